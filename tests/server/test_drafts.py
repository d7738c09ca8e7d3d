"""A step that gives several tokens, as clients, metrics and benchmarks see it."""

import asyncio
import json

import pytest
from server.harness import Server, eventually
from support import greedy, load

from octavo import AsyncEngineArgs, AsyncLLM, OctavoError
from octavo.cli.main import main

SPECULATION = {"method": "ngram", "num_speculative_tokens": 8, "prompt_lookup_min": 1}
FLAGS = {"dtype": "float32", "speculative_config": SPECULATION}
PROMPT, LENGTH = "token_5 token_6 token_7", 40
COUNTS = ("drafts", "draft_tokens", "accepted_tokens")


@pytest.fixture(scope="module")
def server(random_model):
    flags = ["--dtype", "float32", "-sc", json.dumps(SPECULATION)]
    with Server(random_model(), *flags, "--chat-template", "{{ messages[0].content }}") as server:
        yield server


@pytest.fixture(scope="module")
def plain(random_model):
    """The whole answer with no drafts, and the answers that each of some of its words stop."""
    with load(random_model(), dtype="float32", speculative_config="none") as llm:
        whole = llm.generate(PROMPT, greedy(LENGTH))[0].outputs[0]
        stops = [greedy(LENGTH, logprobs=0, stop=f"{word} ") for word in whole.text.split()[20:25]]
        return whole, [(each, llm.generate(PROMPT, each)[0].outputs[0]) for each in stops]


def accepted(server):
    return server.metric("spec_decode_num_accepted_tokens_total")


def test_a_prediction_is_drafted_from_and_is_only_a_hint(server, plain):
    text, chat = plain[0].text, [{"role": "user", "content": PROMPT}]
    parts = [{"type": "text", "text": each} for each in (text[:33], text[33:])]
    for content, least in ((text, 20), (parts, 20), ("token_9 " * 10**5, 0), ("", 0)):
        before, hint = accepted(server), {"type": "content", "content": content}
        assert (
            server.chat(chat, max_tokens=LENGTH, prediction=hint).choices[0].message.content == text
        )
        assert accepted(server) - before >= least
    assert "unknown field" not in server.log
    status, answer = server.ask("/v1/completions", {"prompt": "a", "prediction": {"content": 5}})
    assert (status, answer["error"]["param"]) == (400, "prediction")


def test_tokens_after_a_stop_string_leave_no_trace_in_a_server(server, plain):
    hint = {"type": "content", "content": plain[0].text}
    names = ("generation_tokens_total", "inter_token_latency_seconds_count")
    before, total, guessed = list(map(server.metric, names)), 0, accepted(server)
    for params, wanted in plain[1]:
        answer = server.complete(PROMPT, LENGTH, prediction=hint, stop=params.stop, logprobs=0)
        choice, count = answer.choices[0], len(wanted.token_ids)
        assert (choice.text, answer.usage.completion_tokens) == (wanted.text, count)
        assert len(choice.logprobs.tokens) == count
        total += count
    eventually(server.idle)
    tokens, gaps = (server.metric(name) - old for name, old in zip(names, before, strict=True))
    assert (tokens, gaps) == (total, total - len(plain[1]))
    assert accepted(server) - guessed > total / 2


def test_nor_in_python(random_model, plain):
    prompt = {"prompt": PROMPT, "prediction": plain[0].token_ids}
    with load(random_model(), **FLAGS) as llm:
        for params, wanted in plain[1]:
            assert llm.generate(prompt, params)[0].outputs == [wanted]
        assert llm._offline.engine.acceptance.accepted_tokens > 20
        with pytest.raises(OctavoError, match="prediction holds the token id"):
            llm.generate({"prompt": PROMPT, "prediction": [10**6]})


@pytest.mark.exhaustive
def test_nor_in_an_async_engine(random_model, plain):
    engine = AsyncLLM(AsyncEngineArgs(random_model(), device="cpu", **FLAGS))

    async def last(params):
        prompt = {"prompt": PROMPT, "prediction": plain[0].text}
        return [each async for each in engine.generate(prompt, params, "id")][-1]

    try:
        for params, wanted in plain[1]:
            assert asyncio.run(last(params)).outputs == [wanted]
    finally:
        engine.shutdown()


def test_the_counters_the_log_and_the_benchmark_agree(server, tmp_path, caplog):
    before = [server.metric(f"spec_decode_num_{name}_total") for name in COUNTS]
    words = (
        f"bench serve --base-url {server.url} --num-prompts 1 --input-len 8 --temperature 0".split()
    )
    assert main([*words, "--save-result", "--result-filename", str(tmp_path / "out")]) == 0
    saved = json.loads((tmp_path / "out").read_text())
    after = [server.metric(f"spec_decode_num_{name}_total") for name in COUNTS]
    drafts, drafted, kept = (new - old for new, old in zip(after, before, strict=True))
    assert saved["spec_decode_acceptance_rate"] == 100 * kept / drafted
    assert saved["spec_decode_acceptance_length"] == 1 + kept / drafts
    assert sum(saved["spec_decode_per_position_acceptance_rates"]) == pytest.approx(kept / drafts)
    assert "--speculative-config none" in caplog.text
    eventually(lambda: "mean acceptance length" in server.log)


@pytest.mark.parametrize(
    "command",
    ["latency --num-iters 1 --num-iters-warmup 1 --batch-size 1", "throughput --num-prompts 1"],
)
def test_random_benchmarks_speculate_only_if_asked(random_model, tmp_path, command, capsys):
    words = [
        *f"bench {command} --input-len 300 --output-len 200 --kv-cache-memory-bytes 64M".split()
    ]
    words += ["--model", str(random_model()), "--output-json", str(tmp_path / "out")]
    for flags in ([], ["-sc", json.dumps(SPECULATION)]):
        assert main(words + flags) == 0
        saved = json.loads((tmp_path / "out").read_text())
        assert ("spec_decode_num_drafts" in saved) == bool(flags)
        assert ("Draft acceptance rate" in capsys.readouterr().out) == bool(flags)
