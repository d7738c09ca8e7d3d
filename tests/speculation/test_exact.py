"""On the CPU, drafts change no bit, whether they are right, wrong or mixed."""

import json
import math
import random
from contextlib import ExitStack
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lora.rig import make
from models.matrix import MODELS
from speculation.rig import Free, bits, engine_of, tell
from support import FORMATS, SMOL, VOCAB, greedy, load, random_tokens

from octavo import SamplingParams
from octavo.engine import masks
from octavo.spec.request import Thinking, ThinkingBudget

slow = pytest.mark.exhaustive
PARAMS = st.fixed_dictionaries(
    {
        "max_tokens": st.integers(6, 110) | st.just(None),
        "temperature": st.sampled_from([0, 0.8]),
        "top_p": st.sampled_from([1, 0.7]),
        "n": st.integers(1, 3),
        "prompt_logprobs": st.sampled_from([None, 1]),
        "logprobs": st.sampled_from([0, 3]),
        "repetition_penalty": st.sampled_from([1, 1.3]),
        "frequency_penalty": st.sampled_from([0, 0.6]),
        "min_tokens": st.sampled_from([0, 6]),
        "stop_token_ids": st.sampled_from([None, [5, 6], list(range(30))]),
        "stop": st.sampled_from([None, ["token_17"]]),
        "bad_words": st.sampled_from([None, [f"token_{i} token_{i}" for i in range(VOCAB)]]),
    }
)
PROMPT = st.builds(random_tokens, st.integers(1, 70), st.integers(0, 2))
SETUPS = [
    ("llama", {"enable_lora": True, "max_model_len": 144}),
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
    ("llama", {"quantization": "int4", "enable_lora": True, "max_loras": 2}),
    ("llama", {"tensor_parallel_size": 2, "enable_lora": True}),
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


@pytest.fixture(scope="module")
def adapters(random_model, tmp_path_factory):
    """Of the Llama, after none."""
    model = random_model(MODELS["llama"][0], **MODELS["llama"][1])
    return [None, *(make(model, tmp_path_factory.mktemp("lora"), seed).request for seed in (1, 2))]


def told(plain, drafting, prompts, params, right, adapters=None):
    """The outputs of both. The oracle knows a sequence by its seed and its choice."""
    params = [replace(each, seed=seed) for seed, each in enumerate(params)]
    wanted = plain.generate(prompts, params, use_tqdm=False, lora_request=adapters)
    answers = [[list(each.token_ids) for each in output.outputs] for output in wanted]
    tell(engine_of(drafting), lambda s: answers[s.request.seed][s.choice], right)
    return wanted, drafting.generate(prompts, params, use_tqdm=False, lora_request=adapters)


@settings(max_examples=10)
@given(
    requests=st.lists(st.tuples(PROMPT, PARAMS, st.integers(0, 2)), min_size=1, max_size=3),
    right=st.sampled_from([0, 0.5, 0.9, 1]),
)
def test_drafts_change_no_bit(engines, adapters, requests, right):
    prompts, params, numbers = zip(*requests, strict=True)
    adapted = bool(engine_of(engines[0]).plan.config.adapter_slots)
    own = [adapters[number * adapted] for number in numbers]
    params = [SamplingParams(**each) for each in params]
    wanted, got = told(*engines, list(prompts), params, right, own)
    assert bits(got) == bits(wanted)
    assert [each.prompt_logprobs for each in got] == [each.prompt_logprobs for each in wanted]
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
def tinies():
    """SmolLM2's tokenizer, on one small layer of random weights."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 72, "head_dim": 8}
    flags = {"load_format": "dummy", "hf_overrides": sizes}
    with load(SMOL, speculative_config="none", **flags) as plain, load(SMOL, **flags) as drafting:
        yield plain, drafting


@pytest.fixture
def patient(monkeypatch):
    """So that the clock has no say in how far a grammar is followed."""
    monkeypatch.setattr(masks, "_SLOW_SECONDS", math.inf)
    monkeypatch.setattr(masks, "_DRAFT_SECONDS", math.inf)


KEYS = ("name_of_the_city", "number_of_inhabitants", "best_known_landmark")
SCHEMA = {"type": "object", "required": KEYS, "additionalProperties": False}
SCHEMA["properties"] = {key: {"type": "string", "maxLength": 12} for key in KEYS}
GRAMMARS = [
    {"json": SCHEMA},
    {"regex": r"(\d{1,4} (bottles|jars) on the wall, ){3}é?"},
    {"choice": ["one and the same", "one and another", "one"]},
    {"grammar": 'start: item+\nitem: "(" item? ")" | /[a-z]{1,5}/ ";"'},
    None,
]


def test_what_a_grammar_forces_is_drafted_though_every_guess_is_wrong(tinies, patient):
    params = SamplingParams(logprobs=1, max_tokens=150, structured_outputs=GRAMMARS[0])
    before = engine_of(tinies[1]).acceptance.accepted_tokens
    wanted, got = told(*tinies, ["Paris, in JSON:"], [params], 0)
    assert bits(got) == bits(wanted)
    assert tuple(json.loads(got[0].outputs[0].text)) == KEYS
    assert engine_of(tinies[1]).acceptance.accepted_tokens - before > 10


@pytest.mark.parametrize("right", [0.7, 1])
@pytest.mark.parametrize("thinks", [False, True])
def test_drafts_change_no_bit_under_grammars_and_thinking_budgets(
    tinies, patient, monkeypatch, thinks, right
):
    end, line = 7, 198
    thinking = Thinking(None, ((end,),), before=(line,), after=(line, line))
    budget = ThinkingBudget(9, (), thinking.ends, (end, line, line))
    for processor in (each._offline.frontend.input_processor for each in tinies if thinks):

        def blank(params, plain=processor.blank):
            return replace(plain(params, thinking), thinking_budget=budget)

        monkeypatch.setattr(processor, "blank", blank)
    params = [
        SamplingParams(n=2, logprobs=1, max_tokens=40, min_tokens=5, structured_outputs=each)
        for each in GRAMMARS
    ]
    before = engine_of(tinies[1]).acceptance.accepted_tokens
    wanted, got = told(*tinies, ["Go on:"] * len(params), params, right)
    assert bits(got) == bits(wanted)
    assert engine_of(tinies[1]).acceptance.accepted_tokens - before > 100
    assert all((each.outputs[0].token_ids[9:10] == [end]) == thinks for each in got)


def test_a_grammar_is_followed_only_for_a_while(tinies, monkeypatch):
    monkeypatch.setattr(masks, "_DRAFT_SECONDS", 0)
    params = SamplingParams(max_tokens=20, structured_outputs=GRAMMARS[0])
    before = engine_of(tinies[1]).acceptance.drafts
    wanted, got = told(*tinies, ["Paris, in JSON:"], [params], 1)
    assert (bits(got), engine_of(tinies[1]).acceptance.drafts) == (bits(wanted), before)


def test_a_quotation_is_drafted_from_the_prompt_by_default(smol, monkeypatch):
    words = ["red", "green", "blue", "cat", "dog", "bird", "sun", "moon"] * 3
    line, engine = " ".join(random.Random(0).sample(words, 24)), engine_of(smol)
    monkeypatch.setattr(engine.speculator, "costs", Free())
    before, outputs = engine.acceptance.accepted_tokens, []
    for most in (0, 16):
        engine.speculator.costs.load = most
        outputs.append(bits(smol.generate(f"{line}\n{line}\n", greedy(24, logprobs=0))))
    assert outputs[0] == outputs[1]
    assert engine.acceptance.accepted_tokens - before >= 20
