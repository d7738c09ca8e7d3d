"""Checkpoints as their tools wrote them, against those tools' loaders."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file
from weights.made import (
    EXACT,
    FIXTURES,
    MIXTURES,
    NAMES,
    assert_as_the_tool,
    config_of,
    expected,
    few,
    matrices,
    scores,
)

from octavo import models
from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.reference.ops import route
from octavo.checkpoint.source import Source
from octavo.checkpoint.tensors import open_weights
from octavo.graph.sharding import weight_table
from octavo.spec.formats import CACHE_DTYPES, Encoding
from octavo.spec.weights import Split, WeightFormat

QUANTIZED = [name for name in NAMES if name != "tensors-cache-only"]
MOSTLY_DENSE = few(QUANTIZED, *{*QUANTIZED} - {*MIXTURES}, "mxfp4-gpt-oss", "gptq-experts")
INTERPRETED = ["gptq-int4-act-order", "gptq-dynamic", "fp8-block"]
INTERPRETED += ["mxfp4-gpt-oss", "tensors-nvfp4-experts", "tensors-int4-experts"]


def formats(name, ranks=1):
    table = weight_table(config_of(FIXTURES / name, ranks=ranks))
    return {(each.layer, each.role.name.lower()): each.format for each in table if each.columns}


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("name", NAMES)
def test_logprobs_are_those_of_the_tools_own_loader(name, device):
    assert_as_the_tool(name, device=device)


def with_near_ties_reversed(name, monkeypatch):
    """Float32 scores, had each expert that lost by under 0.01 of a logit been chosen."""

    def nudged(op, logits, *weights):
        logits, runners_up = logits.copy(), np.argsort(-logits)[:, op.top]
        logits[np.arange(len(logits)), runners_up] += 0.01
        return route(op, logits, *weights)

    monkeypatch.setattr("octavo.backends.reference.ops.route", nudged)
    return scores(FIXTURES / name, device="reference", **EXACT)


def errors_in_16_bits(name, monkeypatch, **flags):
    ours = scores(FIXTURES / name, kv_cache_dtype="float32", **flags)
    error = np.abs(ours - expected(name)["logprobs"])
    if name in MIXTURES:  # of one layer, so a tie that rounding reverses moves only its own token
        error = np.minimum(error, np.abs(ours - with_near_ties_reversed(name, monkeypatch)))
    return error


@pytest.mark.parametrize("name", MOSTLY_DENSE)
def test_in_16_bits_they_differ_only_by_its_rounding(name, monkeypatch):
    """`portable` multiplies no bytes."""
    assert errors_in_16_bits(name, monkeypatch, cpu_isa="portable").max() < 0.03


@pytest.mark.parametrize("name", MOSTLY_DENSE)
def test_rounding_activations_to_bytes_costs_under_0_003_nats(name, monkeypatch):
    """Half of the mean square of the logprobs' errors estimates the KL."""
    assert np.square(errors_in_16_bits(name, monkeypatch)).mean() / 2 < 0.003


@pytest.mark.parametrize("name", few(NAMES, "gptq-int4-act-order"))
def test_two_ranks_give_them_too(name):
    assert_as_the_tool(name, tensor_parallel_size=2)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("tensor", "pipeline"), [(4, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize("name", ["gptq-gpt2", "awq", "tensors-mixed", "fp8-block"])
def test_so_do_other_ranks(name, tensor, pipeline):
    assert_as_the_tool(name, tensor_parallel_size=tensor, pipeline_parallel_size=pipeline)


@pytest.mark.exhaustive
@pytest.mark.parametrize("device", ["h100", "tpu-v6e"])
@pytest.mark.parametrize("name", INTERPRETED)
def test_so_do_the_accelerators_kernels_interpreted(name, device):
    assert_as_the_tool(name, device=device, interpret=True, max_model_len=64)


@pytest.mark.parametrize("cache", CACHE_DTYPES)
@pytest.mark.parametrize("name", few(QUANTIZED, "gptq-int8", "awq"))
def test_every_cache_format_works_with_them(name, cache):
    flags = {"dtype": "float32", "kv_cache_dtype": cache}
    ours, reference = (scores(FIXTURES / name, device=d, **flags) for d in ("cpu", "reference"))
    # The median, because a value on the edge between two of the cache's codes may take either.
    assert np.median(np.abs(ours - reference)) < 1e-3
    assert np.abs(ours - reference).max() < 0.1


@pytest.mark.parametrize("name", QUANTIZED)
def test_the_configs_lists_agree_with_the_tensors(name):
    alone = json.loads((FIXTURES / name / "config.json").read_text())
    listed, found = models.read_config(alone, str(FIXTURES / name)), config_of(FIXTURES / name)
    if name == "tensors-int4-experts":  # only the tensors tell that a router is quantized
        router = "layers.0.block_sparse_moe.gate.weight"
        del found.quantization.storage[router], found.quantization.formats[router]
    assert listed == found


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("name", MOSTLY_DENSE)
def test_rows_come_as_their_format_says_and_no_rank_cuts_a_group(name, ranks):
    config = config_of(FIXTURES / name, ranks=ranks)
    read = open_weights(Source(str(FIXTURES / name)), config, dummy=False)
    shares = weight_table(config, ranks)
    for weight, share in zip(weight_table(config), shares, strict=True):
        if format := weight.format:
            rows = read(weight.members[-1], 3, stop := min(61, weight.rows))
            groups = (stop - 3, format.groups(weight.columns))
            assert (rows.codes.shape, rows.scales.shape) == ((stop - 3, weight.columns), groups)
            assert (rows.factors is not None) == format.row_factors
            assert rows.codes.dtype == NUMPY_TYPES[format.codes]
            assert rows.scales.dtype == NUMPY_TYPES[format.scales]
            assert getattr(rows.zeros, "shape", None) == (groups if format.zero_points else None)
            assert (rows.order is not None) == format.reordered
            if ranks > 1 and weight.split is Split.COLUMNS:
                assert (share.columns % format.group, format.reordered) == (0, False)


@pytest.mark.parametrize("name", MOSTLY_DENSE)
def test_values_depend_neither_on_the_ranks_nor_on_how_rows_are_read(name):
    folder = FIXTURES / name
    whole = matrices(folder, config_of(folder))
    np.testing.assert_equal(matrices(folder, config_of(folder, ranks=4), step=13), whole)


def test_what_a_checkpoint_left_unquantized_stays_so_and_fused_parts_share_a_format():
    found, plain = formats("gptq-dynamic"), WeightFormat(Encoding.INT4, 32, Encoding.FLOAT16)
    assert found[0, "qkv"] == WeightFormat(Encoding.INT8, 16, Encoding.FLOAT16, zero_points=True)
    assert found[0, "up"] == found[1, "down"] == plain
    assert found[0, "down"] is found[1, "qkv"] is found[None, "head"] is None
    assert formats("gptq-v2-head")[None, "head"] == replace(plain, codes=Encoding.INT8)
    assert config_of(FIXTURES / "tensors-cache-only").quantization is None


def test_of_an_act_order_model_ranks_keep_only_the_attentions_output_in_16_bits():
    alone, shared = formats("gptq-int4-act-order"), formats("gptq-int4-act-order", ranks=2)
    assert alone[0, "out"].reordered
    assert alone[0, "down"] == replace(alone[0, "out"], reordered=False)
    assert shared == alone | {(0, "out"): None, (1, "out"): None}


def test_the_fixtures_hold_the_hard_cases():
    def rows(name, layer, weight):
        config = config_of(FIXTURES / name)
        [found] = [
            w for w in weight_table(config) if (w.layer, w.role.name.lower()) == (layer, weight)
        ]
        return open_weights(Source(str(FIXTURES / name)), config, False)(found, 0, found.rows)

    # GPTQ's older layout has no code for the lowest zero point.
    assert [rows("gptq-zero-points", at, "out").zeros.min() for at in (0, 1)] == [-8, -128]
    assert rows("gptq-v2-head", 0, "out").zeros.min() == -8
    for name in ("gptq-int4-act-order", "gptq-gpt2", "tensors-int4-act-order"):
        assert rows(name, 0, "qkv").order.tolist() != list(range(64))
    assert len(np.unique(rows("tensors-nvfp4", 0, "qkv").factors)) == 3
    assert len(np.unique(rows("tensors-nvfp4-experts", 0, "up").factors)) == 2
    stored = load_file(FIXTURES / "gptq-experts/model.safetensors")
    orders = {stored[f"model.layers.0.mlp.experts.{i}.down_proj.g_idx"].tobytes() for i in range(3)}
    assert len(orders) == 3
    assert formats("tensors-int4-experts")[0, "router"].codes is Encoding.INT4
    assert formats("awq-experts")[0, "router"] is None
