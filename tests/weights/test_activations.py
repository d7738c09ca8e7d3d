"""Which checkpoints ask for 8-bit activations, as a GPU with such matrix units then takes."""

import json

import pytest
from weights.made import FIXTURES, NAMES, config_of

from octavo import models
from octavo.graph.sharding import weight_table

# By the recipes in `make_fixtures.py`.
ROUNDING = {"fp8-block", "fp8-tensor", "fp8-experts", "fp8-fused-experts", "modelopt-fp8"}
ROUNDING |= {"tensors-w8a8", "tensors-fp8-tensor", "tensors-fp8-rows"}
FP8, INT8 = {"num_bits": 8, "type": "float"}, {"num_bits": 8, "type": "int"}
E4M3 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}


def flags(config):
    return {each.format.activations for each in weight_table(config) if each.format}


def tensors(weights, inputs):
    group = {"weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"0": group}}


def quark(**scheme):
    return {"quant_method": "quark", "global_quant_config": {"weight": E4M3} | scheme}


@pytest.mark.parametrize(
    "name", sorted({*NAMES} - {"modelopt-mixed-experts", "tensors-cache-only"})
)
def test_as_the_tools_write_it(name):
    assert flags(config_of(FIXTURES / name)) == {name in ROUNDING}


def test_of_a_mixed_checkpoint_only_the_fp8_layers_do():
    table = weight_table(config_of(FIXTURES / "modelopt-mixed-experts"))
    found = {each.role.name: each.format.activations for each in table if each.format}
    assert found == {"QKV": True, "OUT": True, "UP": False, "DOWN": False}


@pytest.mark.parametrize(
    ("scheme", "rounds"),
    [
        ({"quant_method": "fp8"}, False),
        ({"quant_method": "fp8", "activation_scheme": "static"}, True),
        ({"quant_method": "fp8", "activation_scheme": None}, False),
        ({"quant_method": "fp8", "activation_scheme": "none"}, False),
        ({"quant_method": "fbgemm_fp8"}, True),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, True),
        ({"quant_method": "auto-round", "bits": 8, "act_bits": 8}, False),
        (quark(), False),
        (quark(input_tensors=E4M3), True),
        (quark(input_tensors={"dtype": "int8"}), False),
        (tensors(FP8, FP8), True),
        (tensors(FP8, None), False),
        (tensors(INT8, INT8), True),
        (tensors(INT8, FP8), False),
        (tensors(INT8, INT8 | {"symmetric": False}), False),
        (tensors(INT8 | {"num_bits": 4}, INT8), False),
    ],
)
def test_only_inputs_that_are_rounded_as_the_weights_are_count(scheme, rounds):
    raw = json.loads((FIXTURES / "awq/config.json").read_text())
    assert flags(models.read_config(raw | {"quantization_config": scheme}, "m")) == {rounds}


@pytest.mark.parametrize(
    ("name", "words"), [("modelopt-fp8", "GPU"), ("modelopt-nvfp4", "does not")]
)
def test_the_log_says_where_they_are_rounded(name, words):
    [note] = config_of(FIXTURES / name).quantization.notes
    assert words in note
