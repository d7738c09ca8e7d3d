"""Keys are centred and balanced by statistics that start-up measures."""

import numpy as np
import pytest
from accuracy.rig import SMALL, as_json, edited, save_ids, with_key_bias, with_large_keys
from models.matrix import MODELS
from support import greedy, load, random_tokens, score

from octavo.accuracy import passage
from octavo.accuracy.statistics import key_statistics
from octavo.planning.prepare import prepare
from octavo.spec.options import EngineOptions

SLOW = pytest.mark.exhaustive
QWEN = SMALL | {"rope_theta": 1e6}
BIASES = {14: 110, 15: 395, 30: 250, 31: 180}  # on the slowest pairs, as in Qwen2.5


def measured(model, **flags):
    with load(model, **{"kv_cache_dtype": "int8", "skip_tokenizer_init": True} | flags) as llm:
        return llm._offline.engine.plan.key_statistics


def arrays(statistics):
    return np.array([[np.frombuffer(x, np.float32) for x in each] for each in statistics.values()])


@pytest.fixture(scope="module")
def model(random_model):
    return random_model(**SMALL)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_int4_is_what_the_recipe_says(random_model, tmp_path, device):
    from accuracy.recipe import Recipe

    biases = {0: {3: 2, 9: -4, 15: 20}, 1: {12: 3, 44: 5}}
    model = with_key_bias(random_model(head_dim=32), tmp_path, biases)
    recipe, tokens = Recipe(model), random_tokens(230)
    true, wanted = (
        recipe.logprobs(tokens, attention=each)[np.arange(229), tokens[1:]]
        for each in (None, recipe.int4)
    )
    flags = {"dtype": "float32", "kv_cache_dtype": "int4", "max_num_batched_tokens": 50}
    found = score(load(model, device=device, **flags), tokens)
    # Position 80 is the first to read 4 bits. A value near a tie may get the next code.
    for part in (slice(0, 80), slice(80, 96), slice(96, None)):
        assert np.abs(found - wanted)[part].mean() < np.abs(true - wanted)[part].mean() / 10


def test_they_are_the_same_bits_whatever_the_settings(model):
    usual = measured(model)
    assert list(usual) == [0, 1, 2, 3]
    for flags in [
        {"kv_cache_dtype": "k=int4,v=fp8_e5m2", "kv_cache_dtype_skip_layers": [1]},
        {"max_num_batched_tokens": 7, "max_num_seqs": 1, "cpu_threads": 3},
        {"max_model_len": 2, "num_gpu_blocks_override": 1},
        {"block_size": 1024, "enable_prefix_caching": False, "skip_tokenizer_init": False},
        {"enable_lora": True, "speculative_config": "none"},
    ]:
        assert measured(model, **flags) == usual, flags


@pytest.mark.parametrize(
    "flags",
    [
        {"device": "reference", "block_size": 5},
        {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
        {"runner": "pooling", "convert": "embed"},
        pytest.param({"device": "h100", "interpret": True, "max_model_len": 64}, marks=SLOW),
        pytest.param({"device": "tpu-v6e", "interpret": True, "max_model_len": 64}, marks=SLOW),
    ],
    ids=str,
)
def test_every_back_end_measures_the_same(model, flags):
    found, wanted = (arrays(measured(model, dtype="float32", **each)) for each in (flags, {}))
    np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_only_what_has_a_use_for_them_is_measured(model, random_model):
    assert not measured(model, kv_cache_dtype="k=fp8,v=int4")
    assert not measured(random_model("deepseek_v3", **MODELS["deepseek_v3"][1]))
    assert np.isfinite(arrays(measured(model, load_format="dummy"))).all()


def test_a_draft_model_has_its_own(model, random_model):
    draft = random_model()
    llm = load(model, kv_cache_dtype="int8", speculative_config={"model": str(draft)})
    assert llm._offline.engine._drafter._plan.key_statistics == measured(draft)


@pytest.mark.parametrize("length", [2, 128])
def test_an_mtp_head_is_measured_on_the_targets_hidden_states(random_model, tmp_path, length):
    from speculation.test_models import Headed

    folder = Headed(random_model, "qwen3_5_text", tmp_path).folder
    flags = {"kv_cache_dtype": "int4", "max_model_len": length}
    llm = load(folder, speculative_config={"method": "mtp"}, **flags)
    plan = llm._offline.engine._drafter._plan
    assert (str(plan.kv_format), len(plan.key_statistics)) == ("int8", length > 2)


def test_tokens_and_layers_that_are_not_finite_are_left_out(model):
    config = prepare(EngineOptions(model=str(model), device="cpu"))[1].config
    rows = np.random.default_rng(0).normal(size=(128, 320)).astype(np.float32)
    late, early, dead, huge = rows.copy(), rows.copy(), rows.copy(), rows * np.float32(1e30)
    late[100:, 5], early[3:, 200] = np.nan, np.inf
    dead[:, :96], dead[:, [224, 240]] = 0, 0  # the first KV head's queries; a pair of the second's
    found = key_statistics(config, dict(enumerate([late, early, dead, huge])))
    assert list(found) == [0, 2, 3]
    assert found[0] == key_statistics(config, dict.fromkeys(range(4), rows[:100]))[0]
    balances = arrays(found)[:, 1]
    assert (balances[1, :32] == 1).all()
    assert ((balances > 0.8) & (balances < 4)).all()


def test_a_model_that_fails_on_the_text_still_answers(model, tmp_path):
    source, plan = prepare(options := EngineOptions(model=str(model), device="cpu"))
    first = passage.tokens(options, source, plan.config)[0]

    def poison(tensors):
        tensors["model.embed_tokens.weight"][first] = np.nan

    llm = load(edited(model, tmp_path, poison), kv_cache_dtype="int8")
    assert list(llm._offline.engine.plan.key_statistics) == [0]
    assert llm.generate([1, 2], greedy(1))[0].outputs[0].finish_reason == "length"


def kl_of_int8(model, folder):
    text = save_ids(folder / "ids.jsonl", random_tokens(300))
    flags = ["--text", text, "--dtype", "float32", "--skip-tokenizer-init", "--formats", "int8"]
    return as_json("eval", model, *flags)["formats"][1]["kl"]


def test_large_key_channels_cost_int8_nothing(random_model, tmp_path):
    plain = random_model(**QWEN)
    usual = kl_of_int8(plain, tmp_path)
    biased = with_key_bias(plain, tmp_path / "biased", dict.fromkeys(range(4), BIASES))
    scaled = with_large_keys(plain, tmp_path / "scaled", {2: 32, 13: 256}, head_size=32)
    assert kl_of_int8(biased, tmp_path) < 2 * usual
    assert kl_of_int8(scaled, tmp_path) < 1.2 * usual


@pytest.mark.parametrize(
    ("family", "settings", "name", "channels"),
    [
        ("gpt2", {}, "transformer.h.0.attn.c_attn.bias", [75, 90, 110]),
        # Half of a head has RoPE, in neighbouring pairs. Channels 14 and 15 are the slowest.
        ("glm4", QWEN, "model.layers.0.self_attn.k_proj.bias", [15, 20, 46]),
    ],
)
def test_other_kinds_of_rope_are_centred_too(
    random_model, tmp_path, family, settings, name, channels
):
    def change(tensors):
        tensors[name][channels] += 300

    plain = random_model(family, **settings)
    biased = edited(plain, tmp_path / "biased", change)
    assert kl_of_int8(biased, tmp_path) < 2 * kl_of_int8(plain, tmp_path)
