"""Whole models with `--interpret`, against the other back ends."""

import contextlib
import logging
import os

import jax
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental.pallas import tpu as pltpu
from server.harness import Server
from support import SMOL, answer_scores, greedy, load, prompt_scores, random_tokens
from tpu.rig import ENCODINGS, case

from octavo import SamplingParams
from octavo.engine.warmup import warm_up

TPU = {"device": "tpu-v6e", "interpret": True, "kv_cache_memory_bytes": "8M"}
ONE_BUCKET = {"max_num_batched_tokens": 16, "max_num_seqs": 4, "block_size": 16}


def _assert_alike(got, wanted, tolerance):
    for ours, theirs in zip(got, wanted, strict=True):
        assert ours.num_cached_tokens == theirs.num_cached_tokens
        if theirs.prompt_logprobs:
            np.testing.assert_allclose(prompt_scores(ours), prompt_scores(theirs), atol=tolerance)
        for a, b in zip(ours.outputs, theirs.outputs, strict=True):
            assert a.token_ids == b.token_ids
            np.testing.assert_allclose(answer_scores(a), answer_scores(b), atol=tolerance)


@pytest.mark.exhaustive
@pytest.mark.parametrize("races", [False, True])
def test_smollm2_matches_the_cpu_with_a_prefix_hit(races):
    flags = {"dtype": "float32", "max_model_len": 64, "kv_cache_memory_bytes": "8M"} | ONE_BUCKET
    prompt = "The leaves of many trees change colour in autumn, and they do so because the days"
    params = greedy(3, logprobs=0)
    detector = pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True))
    with load(SMOL, **flags) as cpu, load(SMOL, **flags | TPU) as tpu:
        for hit in (0, 16):
            with detector if races and not hit else contextlib.nullcontext():
                got = tpu.generate(prompt, params)
            assert got[0].num_cached_tokens == hit
            _assert_alike(got, cpu.generate(prompt, params), 1e-3)
    assert not (races and interpret_pallas_call.races.races_found)


_WINDOWS = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
_BIASES = {"attention_bias": True, "mlp_bias": True}


@pytest.mark.parametrize(
    ("family", "settings", "ranks", "name"),
    [
        case("llama", _BIASES | {"intermediate_size": 151}, 2, "int8", quick=False),
        case("qwen3", _WINDOWS | {"num_key_value_heads": 1}, 2, "float32", quick=False),
        case("gpt2", {"scale_attn_by_inverse_layer_idx": True}, 3, "float32", quick=False),
        case("qwen2", {"tie_word_embeddings": True}, 6, "float32", quick=False),
        case("mistral", {"sliding_window": 5, "hidden_act": "gelu"}, 1, "float32", quick=False),
    ],
)
def test_families_on_virtual_devices_match_the_reference(
    random_model, family, settings, ranks, name
):
    """The second prompt reads a block that the first fills in the same step."""
    model = random_model(family, **settings)
    flags = {"dtype": "float32", "kv_cache_dtype": name, "max_model_len": 96} | ONE_BUCKET
    flags["max_num_batched_tokens"] = 32
    prompts = [random_tokens(17), random_tokens(21), random_tokens(45, seed=1), [7]]
    drawn = {"seed": 3, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.3, "logit_bias": {5: 2}}
    params = [greedy(4, logprobs=0)] * 2 + [greedy(2, logprobs=40, prompt_logprobs=1)]
    params.append(SamplingParams(n=2, max_tokens=5, logprobs=2, **drawn))
    flags["max_logprobs"] = 40
    wanted = load(model, device="reference", **flags).generate(prompts, params)
    got = load(model, tensor_parallel_size=ranks, **flags | TPU).generate(prompts, params)
    assert got[1].num_cached_tokens == 16
    # An int8 code that falls on the other side of a tie moves a value by 1/127 of its head's range.
    _assert_alike(got, wanted, 5e-3 if name == "int8" else 1e-4)


# Rounding an operand to bfloat16 flips a coarse format's codes, which says nothing of the kernel.
_DTYPE_FOR = {"float32": "float16", "bfloat16": "float32", "float16": "bfloat16"}
_DTYPE_FOR |= {"fp8_e4m3": "float16", "int8": "bfloat16"}


@pytest.mark.parametrize(
    ("dtype", "name"),
    [case(_DTYPE_FOR.get(name, "float32"), name, quick=name == "float16") for name in ENCODINGS],
)
def test_each_dtype_and_each_format_work_on_a_gpt2_of_odd_sizes(random_model, dtype, name):
    flags = {"dtype": dtype, "kv_cache_dtype": name, "max_model_len": 64} | ONE_BUCKET
    tokens, params = random_tokens(4), greedy(1, prompt_logprobs=0)
    got, wanted = (
        prompt_scores(load(random_model("gpt2"), **flags | where).generate(tokens, params)[0])
        for where in (TPU, {"device": "reference"})
    )
    # The reference rounds only the weights to bfloat16, and a TPU their operands too.
    np.testing.assert_allclose(got, wanted, atol=0.05 if dtype == "bfloat16" else 1e-3)


@pytest.mark.parametrize(("asked", "kept"), [("fp8", "fp8_e5m2"), ("fp8_e4m3", "fp8_e4m3")])
def test_the_log_names_the_format_of_the_allocated_cache(random_model, caplog, asked, kept):
    with caplog.at_level(logging.INFO, "octavo"):
        llm = load(random_model(), kv_cache_dtype=asked, **TPU)
    engine = llm._offline.engine
    assert f"KV cache: {kept}," in caplog.text
    assert "Warmed up" not in caplog.text
    assert list(engine.backend.state.cache) == [f"{kept}, folded"]
    assert engine.backend.cache_report().bytes == engine.plan.cache_bytes


@contextlib.contextmanager
def _compilations():
    seen = []

    def listen(event, seconds, **details):
        seen.extend([event] * ("/compile/" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_nothing_is_compiled_once_every_bucket_is(random_model):
    flags = {"max_num_batched_tokens": 32, "max_num_seqs": 3, "max_model_len": 64}
    llm = load(random_model(), max_logprobs=-1, **flags | TPU)
    backend = llm._offline.engine.backend
    with _compilations() as at_start:
        backend.compile_all()
    features = [
        {"prompt_logprobs": 2, "logprobs": -1},
        {"n": 3, "top_k": 4, "top_p": 0.5, "min_p": 0.1, "frequency_penalty": 1},
        {"allowed_token_ids": [3, 4], "logit_bias": {3: 1}},
    ]
    cache = jax.tree.leaves(backend.state.cache)
    with _compilations() as later:
        warm_up(llm._offline.engine.plan, backend)
        for length, each in zip((40, 3, 17), features, strict=True):
            llm.generate([random_tokens(length)] * 2, SamplingParams(max_tokens=3, **each))
    assert at_start
    assert not later
    assert all(each.is_deleted() for each in cache)  # it was donated


@pytest.mark.exhaustive
def test_an_engine_recovers_from_an_interrupt_that_loses_the_cache(random_model, monkeypatch):
    llm = load(random_model(), max_model_len=64, **TPU | ONE_BUCKET)
    backend, prompt = llm._offline.engine.backend, random_tokens(20)
    before, step = llm.generate(prompt, greedy(3))[0], backend._programs.step

    def interrupted(bucket):
        def run(*inputs):
            step(bucket)(*inputs)
            raise KeyboardInterrupt

        return run

    with monkeypatch.context() as patch:
        patch.setattr(backend._programs, "step", interrupted)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(prompt, greedy(3))
    assert llm.generate(prompt, greedy(3))[0].outputs == before.outputs


def test_the_server_answers_as_the_reference_does(random_model, tmp_path, monkeypatch):
    keep = {"XDG_CACHE_HOME": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    monkeypatch.setattr("server.harness.ENVIRONMENT", os.environ | keep)  # which would hide JAX
    model, prompt = random_model(), "token_3 token_9"
    wanted = load(model, device="reference", dtype="float32").generate(prompt, greedy(5))[0]
    flags = ["--device", "tpu-v6e", "--interpret", "--dtype", "float32", "-tp", 2]
    with Server(model, *flags) as server:
        answer = server.client.completions.create(
            model=str(model), prompt=prompt, max_tokens=5, temperature=0
        )
        assert not any("libtpu" in each.path for each in server.engine.memory_maps())
    assert list((tmp_path / "octavo" / "xla").glob("*step*"))
    assert answer.choices[0].text == wanted.outputs[0].text
