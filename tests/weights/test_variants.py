"""The tools' checkpoints as others spell them, and as they come when something is wrong."""

import json
import logging

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import edit_json
from weights.made import (
    EXACT,
    FIXTURES,
    NAMES,
    assert_as_the_tool,
    config_of,
    copy,
    edit_tensors,
    matrices,
    scheme_of,
    scores,
)

from octavo import OctavoError, models
from octavo.checkpoint.source import Source
from octavo.checkpoint.tensors import open_weights
from octavo.graph.sharding import weight_table
from octavo.quantization.weight_formats import with_formats

Q, K = (f"model.layers.0.self_attn.{each}_proj" for each in "qk")
DOWN = "model.layers.1.mlp.down_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [16, 32]}
HEAD = {"lm_head": {"bits": 8, "group_size": 32, "sym": True}}
QUARK_FP8 = {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}}
QUARK = {"quant_method": "quark", "global_quant_config": QUARK_FP8}
BY_LAYER = {"quant_method": "quark", "layer_quant_config": {"*_proj": QUARK_FP8}}
ROTATION = {"name": "rotation", "r1": True, "r2": True, "r3": False, "online_r1_rotation": False}
BY_COLUMN = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 1}
MODELOPT = {"producer": {"name": "modelopt", "version": "0.29"}}
MIXED = MODELOPT | {"quant_algo": "MIXED_PRECISION"}


def tensors(format="pack-quantized", **weights):
    groups = {"0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("gptq-int4-act-order", GPTQ | {"quant_method": " GPTQ", "desc_act": True}),
        ("gptq-int8", GPTQ | {"bits": 8}),  # which does not say that it is symmetric
        ("gptq-int8", GPTQ | {"bits": 8, "sym": True, "checkpoint_format": "gptq_v2"}),
        ("gptq-int8", GPTQ | {"bits": 8, "desc_act": True}),
        ("gptq-int8", GPTQ | {"bits": 8, "desc_act": True, "static_groups": True}),
        ("gptq-int8-rows", GPTQ | {"bits": 8, "group_size": -1, "desc_act": True}),
        ("gptq-v2-head", GPTQ | {"group_size": 16, "format": "gptq_v2", "dynamic": HEAD}),
        ("awq", {"quant_method": "awq_marlin", "bits": 4, "group_size": 32, "version": "GEMM"}),
        ("fp8-block", BLOCKS),
        (
            "fp8-experts",
            BLOCKS | {"fmt": "float8_e4m3fn"},
        ),
        ("tensors-fp8-rows", {"quant_method": "fp8"}),
        ("tensors-fp8-tensor", {"quant_method": "fp8", "activation_scheme": "static"}),
        ("tensors-fp8-tensor", {"quant_method": "modelopt", "quant_algo": "FP8"}),
        ("tensors-fp8-tensor", {"quant_method": "quark", "global_quant_config": QUARK_FP8}),
        ("tensors-fp8-tensor", BY_LAYER),
        ("tensors-fp8-tensor", QUARK | {"algo_config": [ROTATION, {"name": "smooth"}]}),
        ("tensors-fp8-tensor", MODELOPT | {"quant_algo": "FP8", "ignore": ["lm_head"]}),
        ("tensors-fp8-tensor", MODELOPT | {"quantization": {"quant_algo": "FP8"}}),
        ("tensors-fp8-rows", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}),
        ("tensors-cache-only", {"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"}),
        ("tensors-cache-only", {"quant_method": "quark", "global_quant_config": {"weight": None}}),
        ("tensors-cache-only", {"kv_cache_scheme": {"type": "float", "num_bits": 8}}),
    ],
)
def test_other_spellings_of_a_scheme_give_the_same_model(tmp_path, name, scheme):
    folder = copy(name, tmp_path)
    edit_json(folder / "config.json", quantization_config=scheme)
    assert_as_the_tool(name, folder)


@pytest.mark.parametrize(
    ("name", "file", "scheme"),
    [
        ("gptq-gpt2", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True}),
        ("tensors-fp8-tensor", "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}),
    ],
)
def test_a_scheme_may_be_in_a_file_of_its_own_saved_on_windows(tmp_path, name, file, scheme):
    folder = copy(name, tmp_path)
    edit_json(folder / "config.json", quantization_config=None)
    (folder / file).write_text(json.dumps(scheme, indent=1), "utf-8-sig", newline="\r\n")
    assert_as_the_tool(name, folder)


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("modelopt")])
def test_modelopts_own_file_says_as_much_as_the_config(tmp_path, name):
    wanted = config_of(folder := copy(name, tmp_path))
    edit_json(folder / "config.json", quantization_config=None)
    found = config_of(folder)
    assert (found, found.warnings) == (wanted, ())


@pytest.mark.parametrize("name", NAMES)
def test_all_that_the_tools_write_is_understood(name, caplog):
    config = config_of(FIXTURES / name)
    open_weights(Source(str(FIXTURES / name)), config, dummy=False)
    assert (config.warnings, caplog.text) == ((), "")


def test_an_unknown_setting_of_a_scheme_is_named(tmp_path):
    (warning,) = config_of(copy("gptq-int8", tmp_path, outlier_columns=4)).warnings
    assert "'outlier_columns'" in warning


def test_quarks_schemes_for_layers_are_planned_from_the_config_alone():
    raw = json.loads((FIXTURES / "awq/config.json").read_text())
    layers = {"*down_proj": {"weight": None}, "*.1.mlp.*": QUARK_FP8}
    raw["quantization_config"] = BY_LAYER | {"layer_quant_config": layers}
    stored = models.read_config(raw, "m").quantization.storage
    assert set(stored) == {f"layers.1.mlp.{each}_proj.weight" for each in ("gate", "up")}


def test_a_modules_tensors_may_lie_in_different_files(tmp_path):
    folder = copy("fp8-block", tmp_path, modules_to_not_convert=None)
    whole = load_file(folder / "model.safetensors")
    places = {key: f"{at % 3}.safetensors" for at, key in enumerate(sorted(whole))}
    for file in set(places.values()):
        save_file({key: whole[key] for key in whole if places[key] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_as_the_tool("fp8-block", folder)


def test_a_quantized_head_is_used_although_the_config_ties_it(tmp_path):
    folder = copy("gptq-v2-head", tmp_path)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_as_the_tool("gptq-v2-head", folder)


def test_a_token_table_may_be_quantized_as_a_head_is(tmp_path):
    def copy_the_head(tensors):
        del tensors["model.embed_tokens.weight"]
        for key in [key for key in tensors if key.startswith("lm_head")]:
            tensors[key.replace("lm_head", "model.embed_tokens")] = tensors[key].clone()

    groups = scheme_of(FIXTURES / "tensors-mixed")["config_groups"]
    next(g for g in groups.values() if "lm_head" in g["targets"])["targets"].append("Embedding")
    folder = copy("tensors-mixed", tmp_path, config_groups=groups)
    edit_tensors(folder, copy_the_head)
    found = matrices(folder, config_of(folder))
    assert (found[None, "embed_tokens.weight"] == found[None, "lm_head.weight"]).all()
    assert scores(folder, **EXACT) == pytest.approx(
        scores(folder, device="reference", **EXACT), 1e-5
    )


def test_the_flag_may_name_the_checkpoints_method_and_no_other():
    assert_as_the_tool("gptq-int8", quantization="gptq_marlin")
    with pytest.raises(OctavoError, match=r"is int8, but .* quantized with gptq\. Leave it out"):
        scores(FIXTURES / "gptq-int8", quantization="int8")


@pytest.mark.parametrize(("name", "count"), [("tensors-w8a8", 1), ("tensors-int4", 0)])
def test_the_log_says_that_activations_are_not_quantized(caplog, name, count):
    with caplog.at_level(logging.INFO, "octavo"):
        scores(FIXTURES / name)
    assert caplog.text.count("quantizes its activations") == count


@pytest.mark.parametrize(
    ("scheme", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ({"load_in_4bit": True}, "no quant_method"),
        (GPTQ | {"bits": 3}, "gptq in 3 bits"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 2}}}, "gptq in 2 bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "'marlin'"),
        (GPTQ | {"pack_dtype": "int16"}, "'int16'"),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "'inverse'"),
        ({"quant_method": "awq", "version": "GEMV"}, "'gemv'"),
        ({"quant_method": "awq", "bits": 8}, "awq in 8 bits"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "'mx-fp'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "'nvfp4-awq'"),
        (MODELOPT | {"quant_algo": "NVFP4", "group_size": 32}, "group_size '32'"),
        (MODELOPT | {"quant_algo": "MIXED_PRECISION"}, "no quantized_layers"),
        (MIXED | {"quantized_layers": {"lm_head": {"quant_algo": "MXFP8"}}}, "'mxfp8'"),
        ({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}}}, "'fp4'"),
        (MODELOPT | {"quant_algo": "W4A8_AWQ"}, "'w4a8-awq'"),
        (QUARK | {"algo_config": [ROTATION | {"online_r1_rotation": True}]}, "online 'rotation'"),
        (QUARK | {"algo_config": ROTATION | {"r4": True}}, "online 'rotation' in algo_config"),
        (QUARK | {"algo_config": [{"name": "quarot"}]}, "'quarot'"),
        (QUARK | {"online_config": {"online_rotation_layers": ["a"]}}, "online_config"),
        (QUARK | {"layer_type_quant_config": {"Linear": {"weight": {"dtype": "int4"}}}}, "'int4'"),
        (QUARK | {"global_quant_config": {"weight": BY_COLUMN}}, "ch_axis '1'"),
        ({"quant_method": "auto-round", "spinquant_config": {"r4": True}}, "spinquant_config"),
        (tensors("mxfp8-quantized", num_bits=8, type="float"), "'mxfp8-quantized'"),
        (tensors("nvfp4-pack-quantized", num_bits=4, type="float", group_size=8), "group_size '8'"),
        (tensors("mxfp4-pack-quantized", num_bits=4, group_size=32), "4-bit 'int'"),
        (tensors(num_bits=6), "in 6 bits"),
        (tensors(num_bits=4, strategy="tensor_group"), "'tensor-group'"),
        (tensors(num_bits=4) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (
            tensors(num_bits=4)
            | {"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}},
            "transforms",
        ),
    ],
)
def test_what_cannot_be_loaded_is_refused_by_name_from_the_config_alone(tmp_path, scheme, named):
    config = json.loads((FIXTURES / "awq/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    with pytest.raises(OctavoError, match=f"{named}.*Use a GPTQ"):
        scores(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq-int8", {"bits": 4}, r"qweight has the shape \[16, 64\].*\[8, 64\]"),
        ("gptq-int8", {"group_size": 64}, r"scales has the shape \[2, 64\].*\[1, 64\]"),
        ("gptq-int8", {"quant_method": "awq", "bits": 4, "checkpoint_format": "gemm"}, "shape"),
        ("gptq-int8", {"dynamic": {"-:(": {}}}, "no regular expression"),
        ("gptq-int4-act-order", {"desc_act": False}, "g_idx does not fit"),
        ("gptq-int8-rows", {"sym": True}, "qzeros is not symmetric"),
        ("fp8-block", {"weight_block_size": [32, 32]}, "weight_scale_inv has the shape"),
        ("tensors-w8a8", tensors("int-quantized", num_bits=4), "more than the 4 bits"),
        ("tensors-w8a8", {"quant_method": "fp8"}, "weight is of the type I8.*F8_E4M3"),
        ("tensors-int4", tensors(num_bits=4, group_size=32), "weight_zero_point is not symmetric"),
        (
            "tensors-cache-only",
            GPTQ | {"format": "gptq", "ignore": []},
            "lacks the tensor.*qweight",
        ),
    ],
)
def test_a_config_that_does_not_fit_its_tensors_is_named(tmp_path, name, changes, message):
    with pytest.raises(OctavoError, match=message):
        scores(copy(name, tmp_path, **changes))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("awq", lambda t: t.pop(f"{Q}.qzeros"), "lacks the tensor.*q_proj.qzeros"),
        ("awq", lambda t: t.pop(f"{Q}.qweight"), "lacks the tensor.*q_proj.qweight"),
        ("awq", lambda t: t[f"{DOWN}.scales"][1].fill_(torch.nan), "down_proj.scales holds NaN"),
        ("awq", lambda t: t.update({"h.0.mlp.act.scales": torch.ones(9)}), "scales an activation"),
        ("fp8-tensor", lambda t: t.update({f"{Q}.pre_quant_scale": torch.ones(9)}), "scales an"),
        ("fp8-tensor", lambda t: t.update({f"{Q}.input_rotation": torch.ones(9)}), "rotates an"),
        ("fp8-tensor", lambda t: t.pop(f"{Q}.weight_scale_inv"), "q_proj.weight is quantized"),
        ("gptq-int4-act-order", lambda t: t.pop(f"{DOWN}.g_idx"), "lacks.*down_proj.g_idx"),
        ("gptq-int4-act-order", lambda t: t[f"{DOWN}.g_idx"][:1].fill_(-9), "g_idx does not fit"),
        (
            "gptq-int4-act-order",
            lambda t: t[f"{K}.g_idx"].copy_(1 - t[f"{K}.g_idx"]),
            "q_proj, .*k_proj, .*v_proj take the same input.*without act-order",
        ),
    ],
)
def test_a_damaged_checkpoint_is_named(tmp_path, name, damage, message):
    folder = copy(name, tmp_path)
    edit_tensors(folder, damage)
    with pytest.raises(OctavoError, match=message):
        scores(folder)


def test_quantized_tensors_without_their_scheme_are_not_taken_for_numbers(tmp_path):
    folder = copy("tensors-fp8-rows", tmp_path)
    edit_json(folder / "config.json", quantization_config=None)
    with pytest.raises(OctavoError, match=r"is quantized \(F8_E4M3\)"):
        scores(folder)


ODD = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers(-2, 40) | st.text("re:(*+-", max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("a(", max_size=1), inner),
    max_leaves=3,
)


def places(value):
    """Every container within a JSON value, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value) if type(value) is list else 0)
    return [each for key in keys for each in [(value, key), *places(value[key])]]


@settings(max_examples=200)
@given(name=st.sampled_from(NAMES), at=st.integers(0, 999), value=ODD, ranks=st.integers(1, 2))
def test_any_value_anywhere_in_a_scheme_gives_formats_or_a_refusal(name, at, value, ranks):
    raw = json.loads((FIXTURES / name / "config.json").read_text())
    raw["quantization_config"].pop("meta", None)
    found = places(raw["quantization_config"])
    container, key = found[at % len(found)]
    container[key] = value
    try:
        table = weight_table(with_formats(models.read_config(raw, name), None, ranks))
    except OctavoError as error:
        refusal = str(error)
    else:
        assert all(0 < each.format.group <= each.columns for each in table if each.format)
        return
    assert name in refusal
