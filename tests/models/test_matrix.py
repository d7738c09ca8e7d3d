"""Every family, on every back end and with every feature. Registering one puts it here."""

import functools
import logging

import numpy as np
import pytest
from models.matrix import MODELS, every_model
from support import load, random_tokens, score, transformers_score
from tpu.conftest import _own_compilation_cache  # noqa: F401

from octavo import SamplingParams
from octavo.backends.cpu import kernels

LONG, SHORT = 300, 56  # interpreters are slow. Both pass windows and trained lengths.
CHIPS = {"gpu": "h100", "tpu": "tpu-v6e"}
QUANTIZED = {"quantization": "int8", "kv_cache_dtype": "k=int8,v=fp8_e4m3"}
oracle = functools.cache(lambda model, count: transformers_score(model, random_tokens(count)))


@pytest.fixture
def model(random_model, name):
    model_type, settings = MODELS[name]
    return random_model(model_type, **settings)


def engine(model, **flags):
    usual = {"dtype": "float32", "max_model_len": 400, "max_num_batched_tokens": 130}
    return load(model, **usual | {"skip_tokenizer_init": True} | flags)


def scores(model, count, device="cpu", **flags):
    if device in CHIPS:
        flags |= {"interpret": True, "max_model_len": 64, "max_num_batched_tokens": 16}
        flags |= {"max_num_seqs": 4, "block_size": 16, "kv_cache_memory_bytes": "2M"}
    with engine(model, device=CHIPS.get(device, device), **flags) as llm:
        return score(llm, random_tokens(count))


def ranks_for(name):
    return 3 if MODELS[name][0] == "gpt2" else 2  # which has three heads


@every_model()
def test_the_cpu_and_the_reference_match_transformers(model, caplog):
    for flags in [{"device": "reference"}, *({"cpu_isa": isa} for isa in kernels.supported())]:
        found = scores(model, LONG, **flags)
        np.testing.assert_allclose(found, oracle(model, LONG), atol=2e-4, err_msg=str(flags))
    warnings = {each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING}
    assert not [each for each in warnings if "ignores" in each or "no use" in each]


@every_model("gemma2", "glm4", "phi with QK-norm, tied")
def test_a_gpu_matches_transformers(model):
    np.testing.assert_allclose(scores(model, SHORT, "gpu"), oracle(model, SHORT), atol=2e-4)


@every_model("gemma2")
def test_a_tpu_matches_transformers(model):
    np.testing.assert_allclose(scores(model, SHORT, "tpu"), oracle(model, SHORT), atol=2e-4)


def assert_quantized_like_the_reference(model, device):
    """A value near a tie may get the next code, so the bound is a share of what quantizing does."""
    wanted = scores(model, SHORT, "reference", **QUANTIZED)
    cost = np.abs(wanted - oracle(model, SHORT)).mean()
    assert 0 < cost < 0.1
    assert np.abs(scores(model, SHORT, device, **QUANTIZED) - wanted).mean() < cost / 5


@every_model("deepseek_v3", "gemma3", "glm4", "gpt_oss", "phi", "qwen3_next")
def test_a_quantized_cache_and_weights_on_the_cpu(model):
    assert_quantized_like_the_reference(model, "cpu")


@pytest.mark.exhaustive
@every_model()
@pytest.mark.parametrize("device", CHIPS)
def test_a_quantized_cache_and_weights_on_the_chips(model, device):
    assert_quantized_like_the_reference(model, device)


@every_model("olmo2 with one KV head", "gemma3", "phi3")
def test_tensor_ranks_on_the_cpu(model, name):
    found = scores(model, LONG, tensor_parallel_size=ranks_for(name))
    np.testing.assert_allclose(found, oracle(model, LONG), atol=2e-4)


@every_model("gemma2", "phi")
def test_a_pipeline_on_the_cpu_changes_no_bit(model):
    assert scores(model, LONG, pipeline_parallel_size=2).tolist() == scores(model, LONG).tolist()


@pytest.mark.exhaustive
@every_model()
@pytest.mark.parametrize("device", CHIPS)
def test_tensor_ranks_on_the_chips(model, name, device):
    found = scores(model, SHORT, device, tensor_parallel_size=ranks_for(name))
    np.testing.assert_allclose(found, oracle(model, SHORT), atol=2e-4)


@every_model()
def test_chunks_hits_and_preemption_change_no_bit(model):
    shared = random_tokens(150)
    prompts = [shared + random_tokens(n, seed=n) for n in (1, 30)]
    prompts += [random_tokens(n, seed=n) for n in (1, 45, 95)]
    params = SamplingParams(n=2, seed=3, max_tokens=40, logprobs=2, detokenize=False)

    def start(**flags):
        return engine(model, dtype="bfloat16", kv_cache_dtype="int8", max_model_len=224, **flags)

    def answers(llm):
        outputs = llm.generate(prompts, params)
        return [each.outputs for each in outputs], [each.num_cached_tokens for each in outputs]

    expected, _ = answers(start(cpu_threads=1, max_num_seqs=1, enable_prefix_caching=False))
    chunked = start(max_num_batched_tokens=11)
    assert answers(chunked)[0] == expected
    # A snapshot keeps a few tokens away from a prompt's end.
    hits = [128, 160] if chunked._offline.engine.plan.states else [144, 176]
    assert answers(chunked) == (expected, [*hits, 0, 32, 80])
    cramped = start(num_gpu_blocks_override=14)
    assert answers(cramped)[0] == expected
    assert cramped._offline.engine.scheduler.preemptions > 0
