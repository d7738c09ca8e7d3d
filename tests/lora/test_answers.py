"""Logprobs against PEFT's, over families, settings, formats, ranks and back ends."""

import shutil

import numpy as np
import pytest
from lora.rig import (
    CHIPS,
    EVERYTHING,
    LINEAR,
    TOKENS,
    Made,
    adapted,
    assert_like_peft,
    engine,
    make,
    pretrained,
    scores,
)
from models.matrix import MODELS, every_model
from speculation.rig import engine_of, unthrottle
from support import GPT2, SMOL, greedy, random_tokens, transformers_score
from tpu.conftest import _own_compilation_cache  # noqa: F401

from octavo import SamplingParams

slow = pytest.mark.exhaustive


def check(model, made, device="cpu", **flags):
    with engine(model, device, **flags) as llm:
        found, plain = scores(llm, [made.request, None])
    assert_like_peft(found, made, plain)
    np.testing.assert_allclose(plain, transformers_score(model, TOKENS), atol=2e-4)


@every_model("llama, tied and biased", "gpt2", "phi3", "qwen3_next")
@pytest.mark.parametrize("device", ["cpu", pytest.param("reference", marks=slow)])
def test_every_module_of_every_family(random_model, name, tmp_path, device):
    check(*adapted(random_model, name, tmp_path), device)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "use_rslora": True, "stored": "bfloat16"},
        {"target_modules": ["k_proj", "up_proj"], "stored": "float16", "r": 16},
        {"target_modules": r".*\.1\..*(v|down)_proj", "r": 1, "stored": "float64"},
        {"layers_to_transform": 0, "init_lora_weights": "gaussian", "lora_dropout": 0.3},
        {"exclude_modules": r".*\.1\..*", "task_type": "CAUSAL_LM", "init_lora_weights": "mica"},
        {
            "rank_pattern": {"1.self_attn.k_proj": 16, "k_proj": 2, "^model.layers.0.*up_proj": 9},
            "alpha_pattern": {"(q|gate)_proj": 20.5, "proj": 99, "layers.1.mlp.down_proj": -3},
            "use_rslora": True,
        },
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=lambda each: str(each)[:50],
)
def test_pefts_settings(random_model, tmp_path, settings):
    model = random_model("llama", **MODELS["llama, tied and biased"][1])
    check(model, make(model, tmp_path, **settings))


def test_target_modules_that_a_family_lacks(random_model, tmp_path):
    """LFM2's gate_proj is w1 in Transformers, and its last layer has no attention."""
    model = random_model("lfm2", **MODELS["lfm2"][1])
    check(model, make(model, tmp_path, target_modules=["q_proj", "v_proj", "gate_proj"]))


def test_a_routers_own_rank(random_model, tmp_path):
    model = random_model("qwen2_moe", **MODELS["qwen2_moe"][1])
    router = {"target_parameters": ["mlp.gate.weight"], "rank_pattern": {"gate.weight": 3}}
    check(model, make(model, tmp_path, target_modules=["v_proj"], **router))


@slow
@pytest.mark.parametrize("init", ["pissa", "olora"])
def test_an_adapter_that_peft_has_converted_for_the_unchanged_base(random_model, tmp_path, init):
    import peft
    import torch

    config = peft.LoraConfig(r=4, target_modules=LINEAR, init_lora_weights=init)
    tuned = peft.get_peft_model(pretrained(random_model()), config).eval()
    tuned.peft_config["default"].init_lora_weights = True
    tuned.save_pretrained(tmp_path / "start")
    tuned.peft_config["default"].init_lora_weights = init
    for each in (each for name, each in tuned.named_parameters() if "lora_" in name):
        each.data += 0.02 * torch.randn_like(each)
    start = str(tmp_path / "start")
    tuned.save_pretrained(tmp_path / "end", path_initial_model_for_weight_conversion=start)
    check(random_model(), Made(tmp_path / "end", tuned))


@every_model("llama, tied and biased")
@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_ranks(random_model, name, tmp_path, split):
    ranks = 3 if MODELS[name][0] == "gpt2" and split.startswith("tensor") else 2
    check(*adapted(random_model, name, tmp_path), **{split: ranks})


@slow
@pytest.mark.parametrize("name", ["llama, tied and biased", "gpt2", "qwen3_next", "gemma4_text"])
@pytest.mark.parametrize("device", CHIPS)
@pytest.mark.parametrize("ranks", [1, 2])
def test_interpreted_chips(random_model, name, tmp_path, device, ranks):
    ranks += ranks > 1 and name == "gpt2"
    check(*adapted(random_model, name, tmp_path), device, tensor_parallel_size=ranks)


@pytest.fixture(scope="module")
def four(random_model, tmp_path_factory):
    kinds = [
        {"target_modules": EVERYTHING, "r": 16},
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": ["down_proj", "lm_head"], "r": 3},
        {"layers_to_transform": [1]},
    ]
    folders = [tmp_path_factory.mktemp("adapter") for _ in kinds]
    return [make(random_model(), folders[i], i, **each) for i, each in enumerate(kinds)]


@pytest.mark.parametrize("device", ["cpu", *(pytest.param(each, marks=slow) for each in CHIPS)])
@pytest.mark.parametrize("slots", [1, 4])
def test_one_batch_mixes_adapters_and_the_base(random_model, four, device, slots):
    """With one slot, each must leave nothing of itself there for the next."""
    with engine(random_model(), device, max_loras=slots) as llm:
        plain, *found = scores(llm, [None, *(each.request for each in four)])
    for own, made in zip(found, four, strict=True):
        assert_like_peft(own, made, plain)


@pytest.mark.parametrize("device", ["cpu", *(pytest.param(each, marks=slow) for each in CHIPS)])
def test_drafts_are_checked_under_each_rows_adapter(random_model, four, device):
    """Each prediction is PEFT's answer with one token wrong."""
    both, prompt = four[:2], TOKENS[:5]
    wanted = [each.answer(prompt, 8) for each in both]
    guesses = [[*each[:4], each[4] ^ 1, *each[5:]] for each in wanted]
    prompts = [{"prompt_token_ids": prompt, "prediction": each} for each in guesses]
    with engine(random_model(), device, max_loras=2, spec_method="ngram", spec_tokens=4) as llm:
        counts = unthrottle(engine_of(llm)).acceptance
        outputs = llm.generate(prompts, greedy(8), lora_request=[each.request for each in both])
    assert [list(each.outputs[0].token_ids) for each in outputs] == wanted != wanted[::-1]
    assert 6 <= counts.accepted_tokens < counts.draft_tokens


@pytest.mark.parametrize(
    "weights",
    [
        {"dtype": "bfloat16"},
        {"dtype": "bfloat16", "quantization": "int4"},
        pytest.param({"dtype": "float32"}, marks=slow),
        pytest.param({"dtype": "float16", "quantization": "fp8"}, marks=slow),
        pytest.param({"dtype": "bfloat16", "quantization": "int8"}, marks=slow),
    ],
    ids=str,
)
def test_company_turns_and_preemption_change_no_bit(random_model, four, weights):
    requests = [None, *(each.request for each in four)] * 2
    prompts = [TOKENS[:35] + random_tokens(3 * n, seed=n) for n in range(len(requests))]
    params = SamplingParams(n=2, seed=3, max_tokens=40, logprobs=2, detokenize=False)

    def answers(requests, **flags):
        with engine(random_model(), **weights, **flags) as llm:
            return [each.outputs for each in llm.generate(prompts, params, lora_request=requests)]

    alone = answers(requests, max_num_seqs=1, enable_prefix_caching=False, cpu_threads=1)
    assert answers(requests, max_loras=4, max_num_batched_tokens=512) == alone
    assert answers(requests, max_loras=2, max_num_batched_tokens=11) == alone
    assert answers(requests, max_loras=2, num_gpu_blocks_override=14) == alone
    base = answers(None, enable_lora=False)
    assert [a == b for a, b in zip(alone, base, strict=True)] == [not each for each in requests]


def test_the_prefix_cache_goes_by_an_adapters_content(random_model, four, tmp_path):
    def ask(request):
        [output] = llm.generate(TOKENS, greedy(4, logprobs=0), lora_request=request)
        return output.num_cached_tokens, output.outputs

    own = four[1]._replace(folder=shutil.copytree(four[1].folder, tmp_path / "own"))
    with engine(random_model(), block_size=16) as llm:
        assert ask(None)[0] == 0
        cached, first = ask(own.request)
        assert (cached, ask(four[1].request)) == (0, (48, first))  # under another name
        ask(own.request)
        shutil.copytree(four[3].folder, own.folder, dirs_exist_ok=True)
        cached, second = ask(own.request)
        assert (cached, ask(four[3].request)) == (0, (48, second))
        assert second != first


@slow
@pytest.mark.parametrize(
    ("model", "targets"),
    [(SMOL, EVERYTHING), (GPT2, ["c_attn", "c_proj", "c_fc", "wte", "lm_head"])],
)
def test_a_published_model(tmp_path, model, targets):
    """With `-rP`, pytest shows the distance."""
    made = make(model, tmp_path, size=0.02, r=16, lora_alpha=16, target_modules=targets)
    tokens = random_tokens(100, vocab=49152)
    with engine(model, kv_cache_memory_bytes="64M") as llm:
        found, plain = scores(llm, [made.request, None], tokens)
    print(f"from PEFT: {np.abs(found - made.score(tokens)).max():.1e}")
    assert_like_peft(found, made, plain, tokens, atol=2e-3)
