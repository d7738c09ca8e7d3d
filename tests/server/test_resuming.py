"""Interrupted batches. The command runs in this process, and counters stand in for its answers."""

import contextlib
import itertools
import json
import resource
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from server.harness import TINY

from octavo.cli import run_batch
from octavo.cli.main import main
from octavo.server.batch import run
from octavo.server.core.errors import ApiError

FIRST_VERSION = Path(__file__).parent / "batch-v1"  # written by a run that was killed


class Batch:
    def __init__(self, folder, monkeypatch, capsys, caplog):
        self.input, self.output = folder / "in", folder / "out"
        self.folder, self._capsys, self._caplog = folder, capsys, caplog
        self._serial = itertools.count()
        monkeypatch.setattr(run_batch, "open_service", self._open)
        monkeypatch.setattr(run, "_answer", self._answer)

    def write(self, names, prompt="x", **style):
        fields = {"method": "POST", "url": "/v1/completions", "body": {"prompt": prompt}}
        lines = [json.dumps({"custom_id": name} | fields, **style) for name in names]
        self.input.write_text("\n".join(lines))

    def run(self, *flags, dying_at="", file_bytes=None, model=TINY):
        """The status, and the `custom_id`s that were answered."""
        self._dying_at, self.asked = dying_at, []
        self._caplog.clear()
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes or usual[0], usual[1]))
        try:
            status = main(["run-batch", *model, f"-i={self.input}", f"-o={self.output}", *flags])
        except SystemExit as stop:
            status = stop.code
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        self.error = self._capsys.readouterr().err
        records = self._caplog.records
        self.warnings = " ".join(each.message for each in records if each.levelname == "WARNING")
        return status, "".join(map(str, self.asked))

    def results(self):
        lines = self.output.read_text().splitlines()
        return {(result := json.loads(line))["custom_id"]: result for line in lines}

    @contextlib.asynccontextmanager
    async def _open(self, api, options):
        yield SimpleNamespace(dispatcher=SimpleNamespace(failure=None))

    async def _answer(self, service, line):
        if str(line.custom_id) in self._dying_at:
            service.dispatcher.failure = "the engine died."
            raise ApiError(503, "the engine died.")
        self.asked.append(line.custom_id)
        return {"serial": next(self._serial), "text": "x" * 500}


@pytest.fixture
def job(tmp_path, monkeypatch, capsys, caplog):
    """Of the lines a to d, a and c have their answers."""
    job = Batch(tmp_path, monkeypatch, capsys, caplog)
    job.write("abcd")
    assert job.run(dying_at="bd") == (1, "ac")
    return job


@pytest.mark.parametrize(
    ("names", "asked"), [("bcd", "bd"), ("xaybcd", "xybd"), ("dcba", "db"), ("ac", ""), ("c", "")]
)
def test_answers_are_kept_when_lines_are_deleted_inserted_or_moved(job, names, asked):
    before = job.results()
    job.write(names, separators=(" , ", " : "))
    assert job.run() == (0, asked)
    after = job.results()
    assert "".join(after) == names
    assert all(after[name] == before[name] for name in before.keys() & after)
    assert all(each.keys() == {"id", "custom_id", "response", "error"} for each in after.values())
    assert (job.warnings, sorted(job.folder.iterdir())) == ("", [job.input, job.output])


def test_the_answer_to_a_line_outlasts_its_absence_from_an_unfinished_run(job):
    job.write("bcd")
    assert job.run(dying_at="d") == (1, "b")
    job.write("abcd")
    assert job.run() == (0, "d")


def test_a_finished_batch_is_answered_again(job):
    assert [job.run(), job.run()] == [(0, "bd"), (0, "abcd")]
    assert len(job.output.read_text().splitlines()) == 4


@pytest.mark.parametrize(
    "save",
    [
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"),
        lambda data: data.rstrip(),
        lambda data: data + b'{"id": "cut o',
    ],
)
def test_an_output_resumes_however_it_was_saved(job, save):
    job.output.write_bytes(save(job.output.read_bytes()))
    assert [job.run(dying_at="d"), job.run()] == [(1, "b"), (0, "d")]
    assert "".join(job.results()) == "abcd"


def test_a_disk_that_fills_costs_one_line_and_no_finished_answer(job):
    assert job.run(file_bytes=job.output.stat().st_size * 7 // 4)[0] == 2
    assert (job.error.count("\n"), "cannot write" in job.error) == (1, True)
    assert "".join(job.results()) == "acb"
    assert job.run() == (0, "d")


def test_a_disk_that_is_full_at_the_final_sort_costs_no_answer(job):
    assert job.run(dying_at="d") == (1, "b")
    job.write("abc")
    before, files = job.results(), sorted(job.folder.iterdir())
    assert job.run(file_bytes=1000) == (2, "")
    assert (job.error.count("\n"), sorted(job.folder.iterdir())) == (1, files)
    assert job.run() == (0, "")
    assert list(job.results().items()) == sorted(before.items())


def test_a_change_of_settings_is_announced_for_as_long_as_it_shows(job):
    flags = ["--kv-cache-dtype", "int8", "--seed", "1"]
    assert job.run(*flags, dying_at="d") == (1, "b")
    assert "since 2 of the answers (--kv-cache-dtype, --seed)" in job.warnings
    assert job.run(*flags) == (0, "d")
    assert "since 2 of the answers (--kv-cache-dtype, --seed)" in job.warnings
    a, b, c, d = (each["id"].partition("-")[2] for each in job.results().values())
    assert a == c != b == d


@pytest.mark.parametrize(
    ("flags", "changed"),
    [("--dtype=float32", True), ("--max-num-seqs=2", False), ("--num-state-slots=8", False)],
)
def test_a_change_of_settings_shows_in_the_output_alone(job, flags, changed):
    (job.folder / "out.resume").unlink()
    assert job.run(flags) == (0, "bd")
    assert ("settings have changed" in job.warnings) == changed


def test_a_template_that_was_edited_is_a_change_of_settings(job):
    template = job.folder / "template"
    job.output.unlink()
    for text in ("{{ messages }}", "{{ messages }}!"):
        template.write_text(text)
        job.run("--chat-template", str(template), dying_at="d")
    assert "(--chat-template)" in job.warnings


@pytest.mark.parametrize(("prompt", "model"), [("other", TINY), ("x", ["other/model"])])
def test_the_unfinished_answers_of_another_batch_are_set_aside(job, prompt, model):
    before = job.output.read_bytes()
    job.write("abcd", prompt)
    assert job.run(model=model) == (0, "abcd")
    assert "out.1" in job.warnings
    assert (job.folder / "out.1").read_bytes() == before


def test_a_later_releases_output_is_left_alone(job):
    (job.folder / "out.resume").write_text('{"version": 2}')
    assert job.run() == (2, "")
    assert ("later release" in job.error, "".join(job.results())) == (True, "ac")


@pytest.mark.parametrize(
    ("order", "asked"), [(range(6), "slowbad"), ([5, 4, 1, 2, 2, 0], "slow"), ([0, 4, 5], "")]
)
def test_an_output_of_the_first_version_resumes(job, order, asked):
    (job.folder / "out.resume").unlink()
    shutil.copy(FIRST_VERSION / "unfinished.jsonl", job.output)
    lines = (FIRST_VERSION / "requests.jsonl").read_text().splitlines()
    job.input.write_text("\n".join(lines[index] for index in order))
    before = job.results()
    assert job.run() == (0, asked)
    assert all(job.results()[name] == before[name] for name in ("a", "b", 7))
    assert "may have changed" in job.warnings
