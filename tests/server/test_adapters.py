"""Adapters in a server, in a batch and in `AsyncLLM`, with PEFT as their oracle."""

import asyncio
import gc
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from lora.rig import TOKENS, make
from server import harness
from server.harness import Server, eventually, run
from support import greedy, prompt_scores, transformers_score

from octavo import AsyncEngineArgs, AsyncLLM
from octavo.cli.main import main
from octavo.engine import wire
from octavo.server.core.options import UPDATING

FLAGS = ["--dtype", "float32", "--enable-lora", "--served-model-name", "base"]
FLAGS += ["--chat-template", "{{ messages[0].content }}"]
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
CHAT = [{"role": "user", "content": "token_5 token_6"}]
ODD = 'naïve "b"'


@pytest.fixture(scope="module")
def model(random_model):
    return random_model(max_position_embeddings=2**16)


@pytest.fixture(scope="module")
def made(model, tmp_path_factory):
    return [make(model, tmp_path_factory.mktemp("adapter"), seed) for seed in range(3)]


@pytest.fixture(scope="module")
def server(model, made):
    second = json.dumps({"name": ODD, "path": str(made[1].folder), "base_model_name": "parent"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(harness.ENVIRONMENT, UPDATING, "True")
        modules = ["--lora-modules", f"a={made[0].folder}", second]
        started = Server(model, *FLAGS, *modules, "--api-key", "k", key="k")
    with started:
        yield started


def scores(server, name):
    fields = {"prompt": TOKENS, "max_tokens": 0, "echo": True, "logprobs": 0}
    answer = server.client.completions.create(model=name, **fields)
    assert answer.model == name
    return answer.choices[0].logprobs.token_logprobs[1:]


def assert_like(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=2e-4, rtol=0)


def test_requests_name_their_adapters_and_take_turns(server, model, made):
    wanted = {"base": transformers_score(model, TOKENS), "a": made[0].score(), ODD: made[1].score()}
    with ThreadPoolExecutor(6) as threads:
        found = threads.map(lambda name: scores(server, name), [*wanted] * 2)
    for each, name in zip(found, [*wanted] * 2, strict=True):
        assert_like(each, wanted[name])
    cards = [(each.id, each.root, each.parent) for each in server.client.models.list()]
    assert cards[1:] == [("a", str(made[0].folder), "base"), (ODD, str(made[1].folder), "parent")]
    with pytest.raises(openai.NotFoundError, match=r"no model .+c.+Use .+base.+a"):
        scores(server, "c")


def test_every_dialect_takes_the_name(server):
    def texts(name):
        fields = {"model": name, "temperature": 0}
        chat = server.client.chat.completions.create(messages=CHAT, max_tokens=12, **fields)
        response = server.client.responses.create(input=CHAT, max_output_tokens=12, **fields)
        message = server.ask("/v1/messages", fields | {"messages": CHAT, "max_tokens": 12})[1]
        assert {chat.model, response.model, message["model"]} == {name}
        return {
            chat.choices[0].message.content,
            response.output_text,
            message["content"][0]["text"],
        }

    (adapted,), (plain,) = texts("a"), texts("base")
    assert adapted != plain


def test_changes_disturb_no_request_and_a_new_content_hits_no_old_block(server, made, tmp_path):
    folder = shutil.copytree(made[0].folder, tmp_path / "adapter")
    body = {"lora_name": "new", "lora_path": str(folder)}
    fields = {"prompt": TOKENS, "temperature": 0}

    def text(name, length=20):
        return (
            server.client.completions.create(model=name, max_tokens=length, **fields)
            .choices[0]
            .text
        )

    assert server.ask(LOAD, body) == (200, "Success: LoRA adapter 'new' added successfully.")
    with server.client.completions.create(
        model="new", max_tokens=60000, stream=True, **fields
    ) as chunks:
        running = next(chunks).choices[0].text
        assert server.metric("lora_requests_info", running_lora_adapters="new", max_lora="1") > 0
        shutil.copytree(made[2].folder, folder, dirs_exist_ok=True)
        assert server.ask(LOAD, body | {"load_inplace": True})[0] == 200
        assert text("new") != text("a")
        assert_like(scores(server, "new"), made[2].score())
        assert server.ask(UNLOAD, {"lora_name": "new"})[0] == 200
        written = int(server.metric("generation_tokens_total"))
        while running.count("token") < min(written, 3000) + 20:
            running += next(chunks).choices[0].text
    assert running == text("a", running.count("token"))
    assert server.ask(UNLOAD, {"lora_name": "new"})[0] == 404
    assert server.ask("/v1/completions", fields | {"model": "new"})[0] == 404
    eventually(server.idle)
    assert server.metric("lora_requests_info", running_lora_adapters="")
    assert_like(scores(server, ODD), made[1].score())  # which has had to be read again


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"lora_name": "a"}, 400, "is taken"),
        ({"lora_name": "base"}, 400, "the model's own"),
        ({"lora_name": "a\nb"}, 400, "printable"),
        ({"lora_name": "n" * 257}, 400, "1 to 256"),
        ({"lora_name": None}, 400, "needs the field lora_name"),
        ({"lora_path": "/no/such/folder"}, 400, "there is no folder"),
        ({"lora_path": "/" * 2**15}, 413, "larger than"),
    ],
)
def test_a_bad_load_changes_nothing(server, made, changes, status, words):
    found, answer = server.ask(LOAD, {"lora_name": "c", "lora_path": str(made[2].folder)} | changes)
    assert (found, words in answer["error"]["message"]) == (status, True), answer
    assert [each.id for each in server.client.models.list()] == ["base", "a", ODD]


@pytest.mark.parametrize("path", [LOAD, UNLOAD])
def test_changes_need_the_key_and_are_off_by_default(server, tiny_server, made, path):
    body = {"lora_name": "a", "lora_path": str(made[2].folder)}
    assert server.ask(path, body, headers={})[0] == 401
    status, answer = tiny_server.ask(path, body)
    assert (status, UPDATING in answer["error"]["message"]) == (404, True)


def test_the_benchmark_names_adapters(server, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    words = (
        f"bench serve --base-url {server.url} --num-prompts 4 --input-len 4 --output-len 2".split()
    )
    assert main([*words, "--lora-modules", "a", ODD, "--lora-assignment", "round-robin"]) == 0
    assert main([*words, "--lora-modules", "c"]) == 2
    assert "no adapter 'c'" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_a_bad_adapter_stops_the_start_before_the_weights_load(model, random_model, made):
    modules = ["--port", 0, "--lora-modules", f"a={made[0].folder}"]
    assert "needs --enable-lora" in run("serve", model, *modules).stderr
    done = run("serve", random_model(hidden_size=60), *FLAGS, *modules)
    assert (done.returncode, "adapter 'a'" in done.stderr) == (2, True)
    assert "Loaded" not in done.stderr


@pytest.mark.exhaustive
def test_a_batch_names_adapters(model, made, tmp_path):
    body = {"model": "a", "prompt": TOKENS, "max_tokens": 0, "echo": True, "logprobs": 0}
    (tmp_path / "in").write_text(
        json.dumps({"custom_id": 1, "url": "/v1/completions", "body": body})
    )
    files = ["-i", tmp_path / "in", "-o", tmp_path / "out"]
    done = run("run-batch", model, *FLAGS, *files, "--lora-modules", f"a={made[0].folder}")
    assert done.returncode == 0, done.stderr
    [choice] = json.loads((tmp_path / "out").read_text())["response"]["body"]["choices"]
    assert_like(choice["logprobs"]["token_logprobs"][1:], made[0].score())


def test_factors_cross_once_and_are_dropped_with_their_last_holder(model, made, monkeypatch):
    sent, pack = [], wire.pack
    flags = {"dtype": "float32", "enable_lora": True, "kv_cache_memory_bytes": "64M"}
    engine = AsyncLLM(AsyncEngineArgs(model, device="cpu", **flags))
    monkeypatch.setattr(wire, "pack", lambda message: sent.append(message) or pack(message))

    def count(kind):
        return sum(isinstance(each, kind) for each in sent)

    async def check(adapter):
        params = greedy(1, prompt_logprobs=0)
        async for output in engine.generate(TOKENS, params, "id", lora_request=adapter.request):
            assert_like(prompt_scores(output), adapter.score())

    async def together(*adapters):
        await asyncio.gather(*map(check, adapters))

    try:
        asyncio.run(together(made[0]))
        sites = count(wire.AdapterPart)
        asyncio.run(together(*[made[0]] * 3))
        assert (count(wire.AdapterPart), count(wire.DropAdapter)) == (sites, 0)
        assert max(len(pack(each)) for each in sent if isinstance(each, wire.Add)) < 4096
        asyncio.run(together(made[1]))  # and the host keeps only one
        eventually(lambda: gc.collect() >= 0 and count(wire.DropAdapter) == 1)
        asyncio.run(together(*made))
    finally:
        engine.shutdown()
