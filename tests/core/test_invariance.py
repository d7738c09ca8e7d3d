"""On the CPU an answer depends on its request alone, to the last bit."""

import random
from dataclasses import replace

import pytest
from models.matrix import MODELS
from speculation.rig import bits, engine_of, tell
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
from octavo.spec.batch import NULL_BLOCK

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


def roughen(engine, rng):
    """Gives each step a budget of its own, and fills each block that is not cached with NaN."""
    plan, scheduler = engine.plan, engine.scheduler
    schedule, allocate = scheduler.schedule, scheduler.pool.allocate

    def spoil(block):
        engine.backend.write_cache({block: b"\xff" * plan.block_bytes}, {})
        return block

    def uneven(room):
        budget = rng.randint(1, rng.choice([20, plan.max_num_batched_tokens]))
        scheduler._plan = replace(plan, max_num_batched_tokens=budget)
        return schedule(room)

    spoil(NULL_BLOCK)
    scheduler.schedule, scheduler.pool.allocate = uneven, lambda: spoil(allocate())


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", {}),
        ("gemma4_text", {"block_size": 48}),  # windows, and layers that read another's cache
        *(
            pytest.param(*each, marks=pytest.mark.exhaustive)
            for each in [
                ("llama", {"kv_cache_dtype": "int8"}),
                ("llama", {"kv_cache_dtype": "k=int4,v=fp8", "dtype": "float32"}),
                ("gpt2", {"kv_cache_dtype": "k=bfloat16,v=int4", "block_size": 128}),
                ("gpt_oss", {"kv_cache_dtype_skip_layers": [0]}),
                ("gemma4 with heads of 512", {}),
                ("mistral", {}),
                ("deepseek_v3", {}),
                ("qwen3_5_text", {"num_state_slots": 12}),
            ]
        ),
    ],
    ids=str,
)
def test_two_precisions_give_the_same_bits_in_the_least_cache_that_starts(
    random_model, name, flags
):
    model, rng = random_model(MODELS[name][0], **MODELS[name][1]), random.Random(name)
    flags = {"kv_cache_dtype": "int4", "dtype": "bfloat16", "max_model_len": 400} | flags
    text = random_tokens(360)
    prompts = [text, *(text[: rng.randrange(300)] + random_tokens(30, seed) for seed in (1, 2))]
    params = [replace(PARAMS, seed=seed, max_tokens=40) for seed in range(len(prompts))]
    prompts.append(text[:5])  # whose choices all start, and outgrow the cache
    params.append(replace(PARAMS, seed=len(params), n=3, max_tokens=300))
    plain = load(model, speculative_config="none", enable_prefix_caching=False, **flags)
    wanted = plain.generate(prompts, params)

    plan, step = engine_of(plain).plan, 100
    blocks = sum(group.blocks(400, step, plan.block_size) for group in plan.groups)
    size = replace(plan, blocks=blocks).cache_bytes
    rough = load(model, kv_cache_memory_bytes=size, max_num_batched_tokens=step, **flags)
    engine = engine_of(rough)
    assert engine.plan.blocks == blocks
    roughen(engine, rng)
    tell(engine, lambda each: wanted[each.request.seed].outputs[each.choice].token_ids, 0.8)
    assert bits(rough.generate(prompts, params)) == bits(wanted)
    assert engine.scheduler.preemptions > 0
    assert engine.acceptance.accepted_tokens > 0

    rough.generate(text, greedy(1, seed=0))
    [again] = rough.generate(text, params[0])
    assert again.num_cached_tokens >= 256
    assert bits([again]) == bits(wanted[:1])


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
