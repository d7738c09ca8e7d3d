"""On the CPU, drafts change no bit, whether they are right, wrong or mixed."""

import json
import random
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models.matrix import MODELS
from speculation.rig import bits, engine_of, tell, unthrottle
from support import FORMATS, SMOL, VOCAB, greedy, load, random_tokens

from octavo import SamplingParams

slow = pytest.mark.exhaustive
PARAMS = st.fixed_dictionaries(
    {
        "max_tokens": st.integers(2, 110),
        "temperature": st.sampled_from([0, 0.8]),
        "top_p": st.sampled_from([1, 0.7]),
        "n": st.integers(1, 3),
        "seed": st.integers(0, 9),
        "logprobs": st.sampled_from([0, 3]),
        "repetition_penalty": st.sampled_from([1, 1.3]),
        "frequency_penalty": st.sampled_from([0, 0.6]),
        "min_tokens": st.sampled_from([0, 2]),
        "stop_token_ids": st.sampled_from([None, [5, 6]]),
        "stop": st.sampled_from([None, ["token_17"]]),
        "bad_words": st.sampled_from([None, [f"token_{i} token_{i}" for i in range(VOCAB)]]),
    }
)
PROMPT = st.builds(random_tokens, st.integers(1, 70), st.integers(0, 2))
SETUPS = [
    ("llama", {}),
    ("gemma3_text", {"kv_cache_dtype": "int4", "num_gpu_blocks_override": 14}),
    ("qwen3_5_moe_text", {"kv_cache_dtype": "fp8", "num_state_slots": 9}),
]
MORE = [
    *(
        (name, {})
        for name in ("nemotron_h", "lfm2", "deepseek_v3", "gpt_oss", "gemma4_text", "gpt2")
    ),
    *(("mistral", {"kv_cache_dtype": each}) for each in FORMATS),
    ("granitemoehybrid", {"mamba_cache_dtype": "bfloat16", "enable_chunked_prefill": False}),
    ("llama", {"quantization": "int4"}),
    ("llama", {"tensor_parallel_size": 2}),
    ("qwen3_5_text", {"pipeline_parallel_size": 2}),
]


@pytest.fixture(
    scope="module", params=[*SETUPS, *(pytest.param(each, marks=slow) for each in MORE)], ids=str
)
def engines(request, random_model):
    """Without speculation, and with it."""
    (model_type, config), flags = MODELS[request.param[0]], request.param[1]
    model, flags = random_model(model_type, **config), {"max_model_len": 192} | flags
    with ExitStack() as stack:
        yield [
            stack.enter_context(load(model, speculative_config=each, **flags))
            for each in ("none", None)
        ]


def told(plain, drafting, prompts, params, right):
    """The outputs of both. The oracle knows a sequence by its prompt, parameters and choice."""
    wanted = plain.generate(prompts, params, use_tqdm=False)
    answers = {
        (tuple(output.prompt_token_ids), repr(own), each.index): list(each.token_ids)
        for output, own in zip(wanted, params, strict=True)
        for each in output.outputs
    }
    key = lambda s: (tuple(s.request.prompt), repr(s.request.params), s.choice)  # noqa: E731
    tell(engine_of(drafting), lambda sequence: answers[key(sequence)], right)
    return wanted, drafting.generate(prompts, params, use_tqdm=False)


@settings(max_examples=12)
@given(
    requests=st.lists(st.tuples(PROMPT, PARAMS), min_size=1, max_size=3),
    right=st.sampled_from([0, 0.5, 0.9, 1]),
)
def test_drafts_change_no_bit(engines, requests, right):
    prompts, params = [p for p, _ in requests], [SamplingParams(**own) for _, own in requests]
    wanted, got = told(*engines, prompts, params, right)
    assert bits(got) == bits(wanted)
    scheduler = engine_of(engines[1]).scheduler
    scheduler.cache.check_integrity([])
    if scheduler.states:
        scheduler.states.check_integrity()


@pytest.mark.parametrize("right", [0.8, 1])
def test_a_later_turn_hits_what_drafts_have_left(engines, right):
    prompt, acceptance = random_tokens(20, seed=int(right * 10)), engine_of(engines[1]).acceptance
    before = acceptance.accepted_tokens
    first, _ = told(*engines, [prompt], [greedy(100, logprobs=0)], right)
    assert acceptance.accepted_tokens - before > 50
    later = [*prompt, *first[0].outputs[0].token_ids, 1, 2]
    wanted, got = told(*engines, [later], [greedy(9, logprobs=0)], right)
    assert bits(got) == bits(wanted)
    assert got[0].num_cached_tokens == wanted[0].num_cached_tokens > len(prompt)


@pytest.fixture(scope="module")
def smols():
    with load(SMOL, speculative_config="none") as plain, load(SMOL) as drafting:
        yield plain, drafting


KEYS = ("name_of_the_city", "number_of_inhabitants", "best_known_landmark")
SCHEMA = {"type": "object", "required": KEYS, "additionalProperties": False}
SCHEMA["properties"] = {key: {"type": "string", "maxLength": 12} for key in KEYS}


@pytest.mark.parametrize("right", [0, 0.8])
def test_drafts_change_no_bit_under_a_grammar(smols, right):
    params = SamplingParams(
        temperature=0.7, seed=1, n=2, logprobs=1, max_tokens=60, structured_outputs={"json": SCHEMA}
    )
    before = engine_of(smols[1]).acceptance.accepted_tokens
    wanted, got = told(*smols, ["Paris, in JSON:"], [params], right)
    assert bits(got) == bits(wanted)
    assert tuple(json.loads(got[0].outputs[0].text)) == KEYS
    # Even if every guess is wrong, since the keys are forced.
    assert engine_of(smols[1]).acceptance.accepted_tokens - before > 20


def test_a_quotation_is_drafted_from_the_prompt(smols):
    words = " ".join(
        random.Random(0).sample(
            ["red", "green", "blue", "cat", "dog", "bird", "sun", "moon"] * 3, 24
        )
    )
    prompt, engine = f"{words}\n{words}\n", engine_of(smols[1])
    engine.reset()
    before = unthrottle(engine).acceptance.accepted_tokens
    wanted, got = (llm.generate(prompt, greedy(24, logprobs=0)) for llm in smols)
    assert bits(got) == bits(wanted)
    assert engine.acceptance.accepted_tokens - before >= 20
