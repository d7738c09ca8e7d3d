"""The one command for a GPU, interpreted and tiny."""

import json
import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
# What a bare GPU machine lacks. `None` in `sys.modules` makes an import fail.
ABSENT = ["transformers", "tokenizers", "huggingface_hub", "msgspec", "pydantic", "pytest", "yaml"]


def test_every_part_runs_with_few_packages_and_writes_its_rows(tmp_path):
    hide = f"import runpy, sys; sys.modules |= dict.fromkeys({ABSENT}); del sys.argv[0]"
    start = f"{hide}; runpy.run_path(sys.argv[0], run_name='__main__')"
    command = [sys.executable, "-c", start, SCRIPT, "--smoke", "--json", tmp_path / "gpu.json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "gpu.json").read_text())
    assert report["failures"] == []
    assert all(each["passed"] for each in report["checks"])
    parts = "checks", "limits", "decode", "prefill", "matmul", "experts", "models", "host"
    assert all(report[each] for each in parts)


def test_a_job_that_crashes_or_raises_stops_no_other(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parents[1])
    from benchmarks.gpu_report.jobs import Job, Report

    def crash():
        yield {"before": 1}
        os._exit(7)

    works = [crash, lambda: 1 / 0, lambda: iter([{"after": 2}])]
    report = Report(tmp_path / "gpu.json", 60)
    report.run([], [Job("part", str(index), each) for index, each in enumerate(works)])
    saved = json.loads((tmp_path / "gpu.json").read_text())
    assert saved["part"] == [{"job": "0", "before": 1}, {"job": "2", "after": 2}]
    assert [each["error"].split()[-1] for each in saved["failures"]] == ["7", "zero"]
    assert report.conclude() == 1
