"""The ranks' shares, put together again, are the model."""

from dataclasses import replace

import numpy as np
import pytest

from octavo import models
from octavo.backends.reference.weights import dequantize
from octavo.backends.shards import ShardReader
from octavo.checkpoint.source import Source
from octavo.checkpoint.tensors import open_weights
from octavo.graph.sharding import lower, weight_table
from octavo.planning.planner import make_plan
from octavo.spec.devices import Device
from octavo.spec.formats import LayerScales
from octavo.spec.options import EngineOptions
from octavo.spec.rank import Rank
from octavo.spec.weights import Role, Split

LLAMA = {"model_type": "qwen2", "vocab_size": 13, "hidden_size": 64, "intermediate_size": 160}
LLAMA |= {"num_hidden_layers": 5, "num_attention_heads": 12, "num_key_value_heads": 2}
LLAMA |= {"head_dim": 16}
GPT2 = {"model_type": "gpt2", "vocab_size": 7, "n_embd": 24, "n_head": 6, "n_inner": 25}
GPT2 |= {"n_layer": 2}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True}


def plan_for(config, **flags):
    options, device = EngineOptions(model="none", **flags), Device("cpu", "cpu", 2**38)
    return make_plan(options, models.read_config(config, "none"), device)


def numbered(weight, start, stop):
    """Every value differs, a vector's too."""
    values = np.arange(1, weight.rows * (weight.columns or 1) + 1, dtype=np.float32)
    return (values.reshape(weight.rows, -1) if weight.columns else values)[start:stop]


def plain(read, weight, step):
    parts = [read(weight, at, min(at + step, weight.rows)) for at in range(0, weight.rows, step)]
    parts = [dequantize(each, weight.format) if weight.format else each for each in parts]
    return np.concatenate(parts).astype(np.float32)


@pytest.mark.parametrize("ranks", [2, 6])
@pytest.mark.parametrize(
    ("config", "method"),
    [(LLAMA, None), (GPT2, None), (LLAMA, "int4"), (LLAMA, "fp8"), (LLAMA, "gptq")],
)
def test_shares_join_to_the_whole_with_zeros_after_it(config, method, ranks):
    config = config | ({"quantization_config": GPTQ} if method == "gptq" else {})
    plan = plan_for(config, tensor_parallel_size=ranks, quantization=method)
    model = plan.config
    read = open_weights(Source("none"), model, dummy=True) if method else numbered
    spec, readers = model.specs[0], [ShardReader(read, model, ranks, i) for i in range(ranks)]
    counted = replace(plan, kv_scales=(LayerScales(*[tuple(range(spec.kv_heads))] * 2),))
    tables = zip(weight_table(model), weight_table(model, ranks), strict=True)
    for weight, share in (pair for pair in tables if not pair[0].layer):
        whole, shares = plain(read, weight, weight.rows), [plain(r, share, 7) for r in readers]
        if weight.split is None:
            assert all(np.array_equal(each, whole) for each in shares)
        elif weight.split is Split.HEADS:
            heads = np.split(whole, spec.heads + 2 * spec.kv_heads)
            for index, own in enumerate(shares):
                q = np.arange(spec.heads).reshape(ranks, -1)[index]
                k = spec.heads + np.unique(q // (spec.heads // spec.kv_heads))
                wanted = [heads[each] for each in (*q, *k, *k + spec.kv_heads)]
                assert np.array_equal(own, np.concatenate(wanted))
                assert list(counted.scales(0, index).k) == list(k - spec.heads)
        else:
            if weight.split is Split.COLUMNS:
                whole, shares = whole.T, [each.T for each in shares]
            halves = 2 if weight.role is Role.UP and config["model_type"] != "gpt2" else 1
            for at, half in enumerate(np.split(whole, halves)):
                joined = np.concatenate([np.split(each, halves)[at] for each in shares])
                assert np.array_equal(joined[: len(half)], half)
                assert not joined[len(half) :].any()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("stages", [2, 3, 5])
def test_each_weight_is_on_one_stage_but_a_tied_table(stages, tied):
    plan = plan_for(LLAMA | {"tie_word_embeddings": tied}, pipeline_parallel_size=stages)
    table = weight_table(plan.config)
    layers = [Rank.of(plan, index).layers for index in range(stages)]
    assert [index for each in layers for index in each] == list(range(5))
    assert len(layers[-1]) == min(map(len, layers)) >= max(map(len, layers)) - 1
    held = [list(lower(plan.config, 1, each).weights) for each in layers]
    if tied:
        assert held[-1].pop().role is Role.TOKENS
    assert [weight for each in held for weight in each] == table
