"""Models on a hub that fails, which is played by a server on loopback."""

import hashlib
import http.server
import json
import pickle
import shutil
import threading
import time
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest
from huggingface_hub import constants, snapshot_download
from safetensors.numpy import load_file, save_file
from support import greedy, load, random_tokens, score

from octavo import OctavoError
from octavo.checkpoint.source import Source
from octavo.cli.main import main

NAME, TOKENS = "acme/small", random_tokens(12)
GENERATION, TEMPLATES = "generation_config.json", "additional_chat_templates"
FAILURES = {
    "gated": (401, {"X-Error-Code": "GatedRepo"}),
    "private": (401, {"X-Error-Code": "RepoNotFound"}),
    "forbidden": (403, {}),
    "deleted": (404, {"X-Error-Code": "RepoNotFound"}),
    "no such site": (404, {}),
    "limited": (429, {"Retry-After": "300"}),
    "broken": (500, {}),
    "unavailable": (503, {}),
    "login page": (200, {}),
    "hang": "hang",
    "garbage": "garbage",
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.asked.append(path)
        if NAME in path:
            hub.tokens.add(self.headers["Authorization"])
        failure = hub.fails(self.command, path)
        if failure == "hang":
            hub.ended.wait()
        elif failure == "garbage":
            self.wfile.write(b"\x00\xff no HTTP\r\n\r\n")
        elif failure:
            self.reply(*failure, b"<html>")
        elif "/tree/" in path and hub.lists:
            files = [{"type": "file", "path": n, "size": 1, "oid": "0"} for n in hub.files]
            self.reply(200, {}, json.dumps(files).encode())
        elif path.startswith("/api/") and hub.lists:
            self.reply(200, {}, json.dumps({"id": NAME, "sha": hub.commit}).encode())
        elif (data := hub.files.get(path.split("/", 5)[-1])) is not None:
            tags = {"X-Repo-Commit": hub.commit, "ETag": hashlib.sha256(data).hexdigest()}
            self.reply(200, tags, data)
        else:
            self.reply(404, {}, b"")

    do_HEAD = do_GET  # noqa: N815

    def reply(self, status, headers, body):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


class Hub(http.server.ThreadingHTTPServer):
    commit, lists = "a" * 40, True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.asked, self.tokens, self.ended = [], set(), threading.Event()
        self.fail(None)

    def hold(self, folder):
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.files[GENERATION] = b'{"eos_token_id": 5, "max_new_tokens": 3}'

    def fail(self, failure, part="", method=""):
        self.fails = lambda verb, path: part in path and method in verb and FAILURES.get(failure)
        self.asked.clear()


@pytest.fixture
def hub(random_model, tmp_path, monkeypatch):
    with Hub() as server:
        server.hold(random_model())
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setattr("octavo.checkpoint.hub._SECONDS", 60)  # however busy the machine is
        server.slept = []
        clock = SimpleNamespace(**vars(time) | {"sleep": server.slept.append})
        monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.ended.set()
        server.shutdown()


def fetched(**where):
    """What a start asks for, by name."""
    source = Source(NAME, **where)
    source.config()
    paths = source.find_all([GENERATION, "added_tokens.json", "tokenizer.json", "merges.txt"])
    paths += source.find_folder(TEMPLATES) + pickle.loads(pickle.dumps(source)).weights()
    return {path.name: path.read_bytes() for path in paths}


@pytest.mark.parametrize("filled_by", ["octavo", "octavo, from a mirror", "the hub's client"])
@pytest.mark.parametrize("failure", [*FAILURES, "refused"])
def test_a_whole_cache_needs_one_request_however_it_fails(
    hub, failure, filled_by, monkeypatch, caplog
):
    hub.lists = "mirror" not in filled_by
    if "client" in filled_by:
        snapshot_download(NAME)
    else:
        fetched()
    hub.fail(failure)
    if failure == "hang":
        monkeypatch.setattr("octavo.checkpoint.hub._SECONDS", 0.2)
    if failure == "refused":
        hub.shutdown()
        hub.socket.close()
    wanted = (GENERATION, "tokenizer.json", "model.safetensors")
    assert fetched() == {name: hub.files[name] for name in wanted}
    assert len(hub.asked) <= 1
    assert hub.slept == []
    assert caplog.text.count("The hub failed") == 1
    assert ("added_tokens.json" in caplog.text) == ("client" in filled_by)


@pytest.mark.parametrize("vocabulary", ["tokenizer.json", "vocab.txt", "sentencepiece.bpe.model"])
def test_a_cached_tokenizer_of_any_kind_outlives_the_hub(hub, vocabulary):
    hub.files = {"config.json": b"{}", vocabulary: b"{}"}
    snapshot_download(NAME)
    hub.fail("broken")
    assert [each.name for each in Source(NAME).find_all([vocabulary, GENERATION])] == [vocabulary]


def test_a_cached_model_that_is_gated_answers_as_before(hub):
    before = load(NAME).generate("token_1", greedy())[0].outputs
    hub.fail("gated")
    assert load(NAME).generate("token_1", greedy())[0].outputs == before


@pytest.mark.parametrize(("names_commit", "requests"), [(True, 1), (False, 3)])
def test_a_warm_start_follows_a_redirect_only_for_its_commit(hub, caplog, names_commit, requests):
    before = fetched()
    moved = {"Location": "/new/name/resolve/main/config.json"}
    moved |= {"X-Repo-Commit": hub.commit} if names_commit else {}
    hub.asked.clear()
    hub.tokens.clear()
    hub.fails = lambda verb, path: NAME in path and (307, moved)
    assert fetched(token="hf_s3cret") == before
    assert (len(hub.asked), hub.tokens) == (requests, {"Bearer hf_s3cret"})
    assert "WARNING" not in caplog.text


def test_a_warm_start_asks_once_and_a_pinned_one_never(hub, caplog):
    fetched()
    hub.asked.clear()
    assert fetched() == fetched(revision=hub.commit)
    assert len(hub.asked) == 1
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("lists", [True, False])
@pytest.mark.parametrize("rest_cached", [True, False])
@pytest.mark.parametrize("failure", ["limited", "forbidden", "unavailable", "login page"])
def test_a_file_that_fails_alone_is_not_taken_for_absent(hub, failure, rest_cached, lists):
    if rest_cached:
        snapshot_download(NAME, ignore_patterns=GENERATION)
    hub.lists = lists
    hub.fail(failure, GENERATION)
    with pytest.raises(OctavoError, match=f"{GENERATION} is not in the local cache.*try again"):
        load(NAME)
    assert hub.slept == [] or not rest_cached
    hub.fail(None)
    assert GENERATION in fetched()


@pytest.mark.parametrize("revision", ["main", Hub.commit])
@pytest.mark.parametrize(("failure", "part"), [("gated", "/resolve/"), ("limited", "merges.txt")])
def test_a_cached_tokenizer_needs_no_older_form_of_it(hub, failure, part, revision, monkeypatch):
    hub.files["merges.txt"] = b"#\n"
    snapshot_download(NAME, allow_patterns=["*.json", "*.safetensors"])
    hub.fail(failure, part)
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert "tokenizer.json" in fetched(revision=revision)
    assert hub.slept == []


def test_a_tokenizer_in_the_older_form_is_fetched(hub):
    hub.files["merges.txt"] = hub.files.pop("tokenizer.json")
    assert "merges.txt" in fetched()


@pytest.mark.parametrize("failure", ["limited", "hang"])
@pytest.mark.parametrize("lists", [True, False])
def test_a_hub_that_fails_after_a_new_config_is_not_waited_for(
    hub, failure, lists, monkeypatch, caplog
):
    old = fetched()
    hub.commit, hub.lists = "b" * 40, lists
    served = ("/config.json", *["/tree/"] * (not lists))
    hub.fails = lambda _, path: not any(each in path for each in served) and FAILURES[failure]
    monkeypatch.setattr("octavo.checkpoint.hub._PATIENT_SECONDS", 1)
    if failure == "hang":
        monkeypatch.setattr("octavo.checkpoint.hub._SECONDS", 0.3)
    assert fetched() == old
    assert hub.slept == []
    assert "The hub failed" in caplog.text
    assert "in 1 s" not in caplog.text


def test_a_file_that_is_known_to_exist_is_missed_while_the_hub_is_down(hub):
    fetched()
    Source(NAME).find(GENERATION).unlink()
    hub.fail("unavailable")
    with pytest.raises(OctavoError, match=f"{GENERATION}.*HTTP 503"):
        fetched()


def test_missing_weights_are_blamed_on_the_hub(hub):
    snapshot_download(NAME, allow_patterns="*.json")
    hub.fail("gated")
    with pytest.raises(OctavoError, match="it is gated"):
        fetched()


def test_a_sub_folder_is_fetched_kept_and_never_lost_in_silence(hub):
    hub.files[f"{TEMPLATES}/tool_use.jinja"] = b"{{ tools }}"
    hub.fail("unavailable", "/tree/")
    with pytest.raises(OctavoError, match=f"{TEMPLATES}.*HTTP 503"):
        fetched()
    for failure in (None, "unavailable"):
        hub.fail(failure)
        assert fetched()["tool_use.jinja"] == b"{{ tools }}"


@pytest.mark.parametrize(
    ("part", "method"), [("model.safetensors", "GET"), ("tokenizer.json", ""), ("", "GET")]
)
def test_a_new_commit_replaces_the_cached_one_only_when_it_is_whole(
    hub, random_model, part, method
):
    old = fetched()
    hub.commit = "b" * 40
    hub.hold(random_model("qwen2"))
    hub.files["tokenizer.json"] += b" "
    for failure in ((part, method), ()):
        hub.fail("unavailable", *failure)
        assert fetched() == old
    assert hub.slept == []
    hub.fail(None)
    Source(NAME).find("tokenizer.json")  # as a benchmark's client does
    hub.fail("unavailable")
    assert fetched() == old
    hub.fail(None)
    new = fetched()
    assert new["model.safetensors"] == hub.files["model.safetensors"] != old["model.safetensors"]
    hub.fail("unavailable")
    assert fetched() == new


def test_a_lone_file_of_another_name_is_found_on_the_hub(hub, random_model):
    hub.files["gptq_model-8bit-128g.safetensors"] = hub.files.pop("model.safetensors")
    expected = score(load(random_model()), TOKENS).tolist()
    for failure in (None, "unavailable"):
        hub.fail(failure)
        assert score(load(NAME), TOKENS).tolist() == expected


def test_a_tokenizer_needs_no_model_beside_it(hub):
    hub.files = {"tokenizer.json": b"{}"}
    for failure in (None, None, "unavailable"):
        hub.fail(failure)
        found = Source(NAME).find_all(["tokenizer_config.json", "tokenizer.json", "vocab.json"])
        assert [path.name for path in found] == ["tokenizer.json"]
    assert hub.slept == []


def test_a_stored_head_counts_before_it_is_cached(hub, random_model, tmp_path, capsys):
    model = shutil.copytree(random_model(tie_word_embeddings=True), tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    head = np.ascontiguousarray(tensors["model.embed_tokens.weight"][::-1])
    save_file(tensors | {"lm_head.weight": head}, model / "model.safetensors")
    hub.hold(model)
    assert main(["plan", NAME]) == 0
    assert not list(tmp_path.glob("hub/*/snapshots/*/model.safetensors"))
    assert score(load(NAME), TOKENS).tolist() == score(load(model), TOKENS).tolist()


def test_the_flags_token_goes_with_every_request_and_into_no_log(hub, caplog):
    load(NAME, hf_token="hf_s3cret", tokenizer_revision="v2").close()
    assert hub.tokens == {"Bearer hf_s3cret"}
    assert any("/resolve/v2/" in path for path in hub.asked)
    assert "s3cret" not in caplog.text
