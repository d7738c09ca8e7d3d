"""`AsyncLLM` gives what `LLM` gives, and a request that is given up leaves the engine."""

import argparse
import asyncio
import dataclasses
import enum
import gc
import subprocess
import sys
from contextlib import aclosing

import psutil
import pytest
from support import greedy, load, random_tokens

from octavo import (
    LLM,
    AsyncEngineArgs,
    AsyncLLMEngine,
    EngineArgs,
    OctavoError,
    SamplingParams,
    TextPrompt,
    TokensPrompt,
)
from octavo.lora.request import LoRARequest
from octavo.sampling_params import RequestOutputKind, StructuredOutputsParams
from octavo.v1.engine.async_llm import AsyncLLM

LONGEST = 2**20
FLAGS = {"device": "cpu", "kv_cache_memory_bytes": "512M", "cpu_threads": 1}
# These would hold every slot for hours, and no later request of lower priority would be answered.
ENDLESS = greedy(LONGEST - 8, n=2)


@pytest.fixture(scope="module")
def model(random_model):
    return random_model(max_position_embeddings=LONGEST)


def start(model, **flags):
    return AsyncLLM.from_engine_args(AsyncEngineArgs(model, **FLAGS, **flags))


@pytest.fixture(scope="module")
def engine(model):
    flags = {"kv_cache_dtype": "int8", "max_num_seqs": 2, "scheduling_policy": "priority"}
    engine = start(model, enable_log_requests=False, **flags)
    yield engine
    engine.shutdown()


@pytest.fixture(scope="module")
def llm(model):
    with LLM.from_engine_args(EngineArgs(model, kv_cache_dtype="int8", **FLAGS)) as llm:
        yield llm


def run(work):
    """Each in a new event loop, as programs do."""
    return asyncio.run(asyncio.wait_for(work, 120))


async def collect(outputs):
    return [output async for output in outputs]


def whole(engine, prompt, params, **more):
    return run(collect(engine.generate(prompt, params, "id", **more)))


def assert_idle(engine):
    assert engine.get_num_unfinished_requests() == 0
    assert whole(engine, [1], greedy(2), priority=9)[-1].outputs[0].finish_reason == "length"


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_each_kind_of_output_adds_up_to_the_offline_answer(engine, llm, kind):
    prompt = TokensPrompt(prompt_token_ids=random_tokens(9))
    params = SamplingParams(n=2, seed=3, max_tokens=40, logprobs=2, prompt_logprobs=1, stop="n_3")
    (expected,) = llm.generate(prompt, params)
    assert "stop" in {choice.finish_reason for choice in expected.outputs}
    outputs = whole(engine, prompt, dataclasses.replace(params, output_kind=kind))
    assert [each.finished for each in outputs] == [False] * (len(outputs) - 1) + [True]
    if kind is not RequestOutputKind.DELTA:
        assert outputs[-1] == dataclasses.replace(expected, request_id="id")
        assert len(outputs) == 1 or kind is RequestOutputKind.CUMULATIVE
        return
    assert [o.prompt_logprobs for o in outputs if o.prompt_logprobs] == [expected.prompt_logprobs]
    for choice in expected.outputs:
        parts = [part for each in outputs for part in each.outputs if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        assert [scores for part in parts for scores in part.logprobs] == choice.logprobs
        assert [part.finish_reason for part in parts if part.finished()] == [choice.finish_reason]


def test_requests_run_together_and_a_bad_one_fails_alone(engine, llm):
    prompts = [TextPrompt(prompt=f"token_{i} token_7") for i in range(12)]

    async def all_at_once():
        calls = [engine.generate(prompt, greedy(), "same id") for prompt in [[999], *prompts]]
        return await asyncio.gather(*map(collect, calls), return_exceptions=True)

    bad, *good = run(all_at_once())
    assert "token id 999" in str(bad)
    assert [each[-1].outputs for each in good] == [
        o.outputs for o in llm.generate(prompts, greedy())
    ]


@pytest.mark.parametrize("how", ["abort", "abort early", "close", "cancel", "drop"])
def test_a_request_that_is_given_up_leaves_the_engine(engine, how):
    async def give_up():
        outputs = engine.generate([1], ENDLESS, "endless")
        if how != "abort early":
            first = await anext(outputs)
            length = len(first.outputs[0].token_ids)
        if how == "close":
            await outputs.aclose()
        elif how != "drop":
            task = asyncio.create_task(collect(outputs))
            await asyncio.sleep(0)
            assert engine.get_num_unfinished_requests() == 1
            if how == "cancel":
                task.cancel()
                await asyncio.wait([task])
                return
            await engine.abort(["endless", "unknown"])
            last = (await task)[-1]
            assert last.finished
            assert [choice.finish_reason for choice in last.outputs] == ["abort"] * 2
        if how != "abort early":
            assert (len(first.outputs[0].token_ids), first.finished) == (length, False)

    run(give_up())
    assert_idle(engine)


def test_a_programs_own_classes_do_not_reach_the_engine(engine):
    word = enum.StrEnum("Word", ["token_5"]).token_5

    class Own(SamplingParams):
        pass

    params = Own(temperature=0, max_tokens=3, stop=[word], bad_words=[word])
    outputs = whole(engine, TextPrompt(prompt="token_7", cache_salt=word), params)
    assert outputs[-1].finished
    assert_idle(engine)


def test_a_prefix_is_hit_until_the_cache_is_reset(engine):
    def cached():
        return whole(engine, random_tokens(40, seed=1), greedy(1))[-1].num_cached_tokens

    assert (cached(), cached(), run(engine.reset_prefix_cache()), cached()) == (0, 32, True, 0)


def test_what_is_missing_is_refused_by_name(engine, llm):
    adapter = LoRARequest("sql", 1, "/adapters/sql")
    with pytest.raises(OctavoError, match="Start it with --enable-lora"):
        whole(engine, [1], greedy(), lora_request=adapter)
    with pytest.raises(OctavoError, match="Start it with --enable-lora"):
        llm.generate([[1], [2]], lora_request=[None, adapter])
    for request_id in (7, None, [7]):
        with pytest.raises(OctavoError, match="request_id must be text"):
            run(engine.abort(request_id))
    with pytest.raises(OctavoError, match="output_kind"):
        SamplingParams(output_kind="delta")
    with pytest.raises(OctavoError, match="--enable-sleep-mode asks"):
        AsyncLLMEngine.from_engine_args(AsyncEngineArgs("m", enable_sleep_mode=True))
    with pytest.raises(OctavoError, match="did you mean max_model_len"):
        AsyncEngineArgs("m", max_model_length=5)


@pytest.mark.parametrize("end", ["killed", pytest.param("shut down", marks=pytest.mark.exhaustive)])
def test_the_engines_end_reaches_open_and_later_requests(model, end):
    engine = start(model, skip_tokenizer_init=True)
    process = engine._relay._client.process

    async def interrupted():
        await engine.check_health()
        async with aclosing(engine.generate([1], ENDLESS, "endless")) as outputs:
            await anext(outputs)
            process.kill() if end == "killed" else engine.shutdown()
            await collect(outputs)

    for work in (
        interrupted,
        engine.check_health,
        lambda: anext(engine.generate([1], ENDLESS, "")),
    ):
        with pytest.raises(OctavoError, match=f"{end}.*Make a new AsyncLLM"):
            run(work())
    engine.shutdown()
    assert (engine.errored, engine.is_running) == (True, False)
    assert process.poll() is not None


@pytest.mark.exhaustive
def test_no_process_outlives_a_dropped_engine_or_a_failed_start(model, tmp_path):
    before = set(psutil.Process().children())
    start(model, skip_tokenizer_init=True)
    gc.collect()
    (tmp_path / "config.json").write_bytes((model / "config.json").read_bytes())
    (tmp_path / "model.safetensors").write_bytes(b"damaged")
    with pytest.raises(OctavoError, match="safetensors"):
        start(tmp_path, skip_tokenizer_init=True)
    assert set(psutil.Process().children()) == before


@pytest.mark.exhaustive
def test_a_grammar_is_obeyed_and_an_engine_starts_within_a_loop():
    async def ask():
        engine = start("HuggingFaceTB/SmolLM2-135M-Instruct")
        form = StructuredOutputsParams(choice=["red", "blue"])
        outputs = await collect(engine.generate("Sky:", greedy(structured_outputs=form), "id"))
        engine.shutdown()
        return outputs[-1].outputs[0].text

    assert run(ask()) in ("red", "blue")


def test_engine_args_come_from_a_programs_own_parser_and_go_to_llm(random_model):
    parser = argparse.ArgumentParser()
    parser.add_argument("--port")
    line = "--port 1 --max-model-len 1k --hf-token hf_s3cret --trust-remote-code -O3"
    parsed = AsyncEngineArgs.add_cli_args(parser).parse_args(line.split())
    assert (parsed.max_model_len, parsed.tensor_parallel_size) == (1000, 1)
    args = dataclasses.replace(AsyncEngineArgs.from_cli_args(parsed), model=random_model(), **FLAGS)
    assert "max_model_len=1000" in repr(args)
    assert "s3cret" not in repr(args)
    with load(**dataclasses.asdict(args), chat_template="{{ messages[0].content }} token_2") as llm:
        (output,) = llm.chat([{"role": "user", "content": "token_5"}], greedy(2000))
    assert (output.prompt_token_ids, len(output.outputs[0].token_ids)) == ([5, 2], 998)


def test_importing_the_names_loads_no_engine():
    code = "import sys, octavo.outputs, octavo.lora.request; from octavo import EngineArgs\n"
    code += "print({'asyncio', 'numpy', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
