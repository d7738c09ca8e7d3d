"""On the CPU an answer depends on its request alone, to the last bit."""

import pytest
from support import (
    FORMATS,
    SMOL,
    answer_scores,
    greedy,
    load,
    prompt_scores,
    random_tokens,
    score,
)

from octavo import SamplingParams
from octavo.backends.cpu import kernels

SHARED = random_tokens(270)
PROMPTS = [SHARED + random_tokens(n, seed=n) for n in (1, 30)]
PROMPTS += [random_tokens(n, seed=n) for n in (1, 16, 45, 95)]
PARAMS = SamplingParams(
    n=2, seed=3, max_tokens=24, top_p=0.9, frequency_penalty=0.5, logprobs=2, ignore_eos=True
)
SETUPS = [(dtype, format, None) for dtype in ("float32", "bfloat16") for format in FORMATS]
SETUPS += [("float16", "auto", None), ("float16", "k=int8,v=int4", "fp8")]
SETUPS += [("bfloat16", "fp8", "int8"), ("bfloat16", "int8", "int4"), ("float32", "auto", "int4")]


def answers(outputs):
    return [each.outputs for each in outputs]


@pytest.mark.parametrize("isa", kernels.supported())
@pytest.mark.parametrize(("dtype", "format", "weights"), SETUPS)
def test_no_setting_changes_a_bit(random_model, dtype, format, weights, isa):
    model = random_model("qwen3", use_sliding_window=True, sliding_window=50, max_window_layers=1)

    def engine(**flags):
        fixed = {"dtype": dtype, "kv_cache_dtype": format, "cpu_isa": isa, "quantization": weights}
        return load(model, skip_tokenizer_init=True, **fixed, **flags)

    plain = engine(cpu_threads=1, max_num_seqs=1, enable_prefix_caching=False)
    expected = answers(plain.generate(PROMPTS, PARAMS))

    batched = engine(cpu_threads=3)
    assert answers(batched.generate(PROMPTS, PARAMS)) == expected
    again = batched.generate(PROMPTS, PARAMS)
    assert [each.num_cached_tokens for each in again] == [256, 288, 0, 0, 32, 80]
    assert answers(again) == expected

    chunked = engine(max_num_batched_tokens=7, block_size=32)
    assert answers(chunked.generate(PROMPTS, PARAMS)) == expected

    cramped = engine(num_gpu_blocks_override=22, max_num_batched_tokens=100)
    assert answers(cramped.generate(PROMPTS, PARAMS)) == expected
    assert cramped._offline.engine.scheduler.preemptions > 0

    choice = expected[1][1]
    rescored = score(chunked, PROMPTS[1] + choice.token_ids)
    assert rescored[-24:].tolist() == answer_scores(choice)


def test_prompt_scores_survive_preemption_and_a_cached_prompt(random_model):
    params = greedy(40, prompt_logprobs=1)
    expected = [load(random_model()).generate(each, params)[0].prompt_logprobs for each in PROMPTS]
    cramped = load(random_model(), num_gpu_blocks_override=22, max_num_batched_tokens=9)
    for _ in range(2):
        assert [each.prompt_logprobs for each in cramped.generate(PROMPTS, params)] == expected
    assert cramped._offline.engine.scheduler.preemptions > 0


def test_a_real_model_gives_the_same_bits_under_load(smol):
    params = greedy(12, logprobs=1, prompt_logprobs=0)
    prompt = "The history of the book begins with " * 8
    other = load(SMOL, kv_cache_dtype="fp8", cpu_threads=1, max_num_batched_tokens=13)
    alone = other.generate(prompt, params)[0]
    crowded = smol.generate(["Hello", prompt, "One two three " * 20], params)[1]
    assert crowded.outputs == alone.outputs
    assert prompt_scores(crowded) == prompt_scores(alone)
