"""Experts and 4-bit floats: ranks' shares, rounding at load, other names, and damage."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from models.matrix import MODELS
from support import edit_json, load, random_tokens, score, transformers_score
from weights.made import (
    EXACT,
    FIXTURES,
    MIXTURES,
    assert_as_the_tool,
    config_of,
    copy,
    edit_tensors,
    few,
    scheme_of,
    scores,
    values,
)
from weights.test_at_load import rounded

from octavo import OctavoError
from octavo.backends.shards import ShardReader
from octavo.checkpoint.source import Source
from octavo.checkpoint.tensors import open_weights
from octavo.graph.sharding import weight_table
from octavo.spec.formats import Encoding
from octavo.spec.weights import Role

EXPERTS = "model.layers.0.mlp.experts"
TOKENS = random_tokens(40)
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
slow = pytest.mark.exhaustive


def assert_that_shares_make_the_whole(folder, ranks, dummy=False):
    config = config_of(folder, ranks=ranks)
    read = open_weights(Source(str(folder)), config, dummy)
    readers = [ShardReader(read, config, ranks, rank) for rank in range(ranks)]
    alone = {each.key: each.format for each in weight_table(config_of(folder))}
    for whole, share in zip(weight_table(config), weight_table(config, ranks), strict=True):
        if not (whole.experts and whole.columns):
            continue
        assert share.format.codes is alone[whole.key].codes
        # By expert and section, with the axis that ranks share last.
        shape = whole.experts, len(whole.sections), -1
        wanted = values(read, whole).reshape(*shape, whole.columns)
        shares = [values(each, share, 50).reshape(*shape, share.columns) for each in readers]
        if whole.role is Role.UP:
            wanted, *shares = (each.mT for each in (wanted, *shares))
        joined, padding = np.split(np.concatenate(shares, axis=-1), [wanted.shape[-1]], axis=-1)
        np.testing.assert_array_equal(joined, wanted)
        assert wanted.any()
        assert not padding.any()


@pytest.mark.parametrize("ranks", few([2, 4], 2))
@pytest.mark.parametrize(
    "name", few(MIXTURES, "gptq-experts", "mxfp4-gpt-oss", "fp8-fused-experts")
)
def test_ranks_share_each_expert_in_whole_groups(name, ranks):
    assert_that_shares_make_the_whole(FIXTURES / name, ranks)


@pytest.mark.parametrize("ranks", few([2, 4, 8], 2))
@pytest.mark.parametrize(
    ("size", "scheme"),
    [
        (704, NVFP4),
        pytest.param(704, BLOCKS, marks=slow),
        pytest.param(704, {"quant_method": "awq", "group_size": 64}, marks=slow),
        (768, BLOCKS),
        (768, {"quant_method": "gptq", "group_size": 128, "desc_act": True}),
        pytest.param(2880, {"quant_method": "mxfp4"}, marks=slow),
    ],
)
def test_so_they_do_at_published_sizes(tmp_path, size, scheme, ranks):
    config = json.loads((FIXTURES / "fp8-experts/config.json").read_text())
    config |= {"moe_intermediate_size": size, "num_attention_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    assert_that_shares_make_the_whole(tmp_path, ranks, dummy=True)


@pytest.mark.parametrize("method", few(["int8", "int4", "fp8"], "int4"))
@pytest.mark.parametrize("name", few(["mixtral", "mixtral, fused", "gpt_oss"], "mixtral"))
def test_experts_are_rounded_at_load_and_routers_are_not(
    random_model, tmp_path, monkeypatch, name, method
):
    """Without the balancing of int4, which has tests of its own."""
    monkeypatch.setattr("octavo.checkpoint.balance.links", lambda graph: [])

    def round_them(tensors):
        for key, tensor in tensors.items():
            if tensor.ndim == 1 or re.search(r"bias$|(gate|router)\.weight", key):
                continue
            if fp8 and "layers" not in key:
                continue
            for rows in tensor if tensor.ndim == 3 else [tensor]:
                rows = rows.T if name == "gpt_oss" and tensor.ndim == 3 else rows
                group = rows.shape[1] if fp8 else 32
                format = (Encoding.INT8, 64) if method == "int4" and key == head else (codes, group)
                rows.copy_(torch.tensor(rounded(rows.numpy(), *format)))

    fp8 = method == "fp8"
    codes = Encoding.E4M3 if fp8 else Encoding(method)
    model = random_model(MODELS[name][0], **MODELS[name][1])
    tied = json.loads((model / "config.json").read_text())["tie_word_embeddings"]
    head = "model.embed_tokens.weight" if tied else "lm_head.weight"
    edit_tensors(folder := shutil.copytree(model, tmp_path / "rounded"), round_them)
    ours = score(load(model, quantization=method, kv_cache_memory_bytes="8M", **EXACT), TOKENS)
    np.testing.assert_allclose(ours, transformers_score(folder, TOKENS), atol=1e-4)


@pytest.mark.parametrize("name", few(MIXTURES, "modelopt-mixed-experts"))
def test_dummy_experts_come_in_any_scheme(tmp_path, name):
    shutil.copy(FIXTURES / name / "config.json", tmp_path)
    flags = EXACT | {"load_format": "dummy"}
    ours, reference = (scores(tmp_path, device=each, **flags) for each in ("cpu", "reference"))
    assert len(set(ours)) > 30
    np.testing.assert_allclose(ours, reference, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("modelopt-fp8", "modelopt"),
        ("modelopt-nvfp4", "modelopt"),
        ("modelopt-nvfp4", "modelopt_fp4"),
        ("modelopt-mixed-experts", "modelopt"),
        ("mxfp4-gpt-oss", "mxfp4"),
    ],
)
def test_the_flag_may_name_the_checkpoints_method(name, flag):
    assert_as_the_tool(name, quantization=flag)


@pytest.mark.parametrize(
    ("name", "flag", "message"),
    [
        ("modelopt-fp8", "modelopt_fp4", "is modelopt_fp4, but .* with fp8. Leave it out"),
        ("mxfp4-gpt-oss", "modelopt", "is modelopt, but .* with mxfp4. Leave it out"),
        ("tensors-cache-only", "mxfp4", "no quantized weights.*one of int8, int4, fp8"),
    ],
)
def test_it_may_name_no_other(name, flag, message):
    with pytest.raises(OctavoError, match=message):
        scores(FIXTURES / name, quantization=flag)


def rename(folder, *changes):
    def change(tensors):
        for old, new in changes:
            for key in list(tensors):
                tensors[key.replace(old, new)] = tensors.pop(key)

    edit_tensors(folder, change)


@pytest.mark.parametrize("experts", [".experts.", ".moe.experts."])
def test_gemma_4_in_nvfp4_under_its_wrapper(tmp_path, caplog, experts):
    folder, inner = copy(name := "modelopt-nvfp4-experts", tmp_path), "model.language_model."
    text = json.loads((folder / "config.json").read_text().replace('"model.', f'"{inner}'))
    outer = {"model_type": "gemma4", "quantization_config": text.pop("quantization_config")}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": text}))
    rename(folder, ("model.", inner), (".experts.", experts))
    vision = {"model.vision_tower.encoder.up_proj.linear.weight_scale_2": torch.ones(())}
    edit_tensors(folder, lambda tensors: tensors.update(vision))
    assert_as_the_tool(name, folder)
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("target", [r"re:.*mlp\.experts.*", r"re:.*block_sparse_moe.*w\d"])
def test_a_scheme_may_name_experts_as_any_release_does(tmp_path, target):
    [group] = scheme_of(FIXTURES / (name := "tensors-nvfp4-experts"))["config_groups"].values()
    groups = {"0": group | {"targets": [target, "re:.*self_attn.*"]}}
    assert_as_the_tool(name, copy(name, tmp_path, config_groups=groups))


def test_experts_of_a_layer_in_different_formats_are_refused(tmp_path):
    def unquantize(tensors):
        tensors[f"{EXPERTS}.2.up_proj.weight"] = torch.zeros(96, 64)
        del tensors[f"{EXPERTS}.2.up_proj.weight_scale_inv"]

    edit_tensors(by_tensors := copy("fp8-experts", tmp_path), unquantize)
    by_config = copy("gptq-experts", tmp_path, dynamic={r"+:.*experts\.2\.up_proj": {"bits": 8}})
    for folder in (by_tensors, by_config):
        with pytest.raises(OctavoError, match=r"experts.0.up_proj and .*experts.2.up_proj in diff"):
            scores(folder)


def changed(key, change):
    return lambda tensors: tensors.update({key: change(tensors[key]).clone()})


def without(key):
    return lambda tensors: tensors.pop(key)


BLOCK, SCALE = (f"{EXPERTS}.gate_up_proj_{each}" for each in ("blocks", "scales"))
LAST = f"{EXPERTS}.2.up_proj"


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("mxfp4-gpt-oss", without(SCALE), r"lacks the tensor .*gate_up_proj\[0\].weight_scale"),
        ("mxfp4-gpt-oss", without(BLOCK), r"lacks the tensor .*gate_up_proj\[0\].weight"),
        ("mxfp4-gpt-oss", without(f"{EXPERTS}.down_proj_bias"), r"lacks .*down_proj\[0\].bias"),
        ("mxfp4-gpt-oss", changed(BLOCK, lambda x: x[:1]), r"\[1, 192, 2, 16\].* for 4 experts"),
        ("mxfp4-gpt-oss", changed(BLOCK, lambda x: x[:, :0]), r"\[0, 2, 16\] for each expert"),
        ("mxfp4-gpt-oss", changed(SCALE, lambda x: x[0, 0, 0]), r"_scales has the shape \[\]"),
        ("mxfp4-gpt-oss", changed(SCALE, torch.Tensor.float), "_scales is of the type F32"),
        ("mxfp4-gpt-oss", lambda t: t[SCALE][3, 5].fill_(255), "_scales holds NaN"),
        ("fp8-fused-experts", without(f"{EXPERTS}.down_proj_scale_inv"), "down_proj is quantized"),
        ("fp8-experts", without(f"{LAST}.weight"), "lacks the tensor .*2.up_proj.weight,"),
        ("modelopt-mixed-experts", without(f"{LAST}.weight_scale_2"), "lacks.*weight_scale_2"),
        ("modelopt-mixed-experts", changed(f"{LAST}.weight_scale_2", lambda x: x * 0), "scale 0"),
        ("modelopt-mixed-experts", changed(f"{LAST}.weight", lambda x: x[:, 1:]), r"\[96, 31\]"),
        ("modelopt-mixed-experts", without(f"{LAST}.weight_scale"), "lacks.*weight_scale,"),
        (
            "tensors-nvfp4",
            without("model.layers.1.mlp.up_proj.weight_global_scale"),
            "lacks the tensor .*weight_global_scale",
        ),
        ("gptq-experts", changed(f"{LAST}.g_idx", lambda x: 1 - x), "2.up_proj take the same"),
    ],
)
def test_damaged_experts_and_scales_are_named(tmp_path, name, damage, message):
    edit_tensors(folder := copy(name, tmp_path), damage)
    with pytest.raises(OctavoError, match=message):
        scores(folder)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mxfp4-gpt-oss", {"num_local_experts": 3}, r"\[4, .* calls for 3 experts"),
        ("mxfp4-gpt-oss", {"quantization_config": None}, r"lacks the tensor .*gate_up_proj"),
        ("mxfp4-gpt-oss", {"quantization_config": NVFP4}, r"_blocks has the shape"),
        ("modelopt-nvfp4", {"quantization_config": {"quant_method": "mxfp4"}}, "second level"),
        ("modelopt-nvfp4", {"quantization_config": {"quant_method": "fp8"}}, "second level"),
        ("tensors-mxfp4-experts", {"moe_intermediate_size": 64}, r"weight_packed has the shape"),
    ],
)
def test_a_config_that_does_not_fit_its_experts_is_named(tmp_path, name, changes, message):
    edit_json((folder := copy(name, tmp_path)) / "config.json", **changes)
    with pytest.raises(OctavoError, match=message):
        scores(folder)
