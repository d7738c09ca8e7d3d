"""Whatever a checkpoint holds is used as Transformers uses it, or is named."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import GPT2, SMOL, edit_json, load, random_tokens, score, transformers_score

from octavo import OctavoError
from octavo.cli.main import main

TOKENS = random_tokens(40)
TABLES = {"llama": "model.embed_tokens.weight", "gpt2": "transformer.wte.weight"}
BIAS = "model.layers.{}.self_attn.q_proj.bias"
LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.fixture
def copy(random_model, tmp_path):
    return lambda *kind, **settings: shutil.copytree(
        random_model(*kind, **settings), tmp_path / "model"
    )


def add_tensors(model, new):
    file = model / "model.safetensors"
    tensors = {k: v for k, v in (load_file(file) | new).items() if v is not None}
    save_file(tensors, file, {"format": "pt"})


def assert_as_transformers(model, **flags):
    ours = score(load(model, dtype="float32", **flags), TOKENS)
    np.testing.assert_allclose(ours, transformers_score(model, TOKENS), atol=2e-4)


def warnings(caplog):
    ours = (record for record in caplog.records if record.name == "octavo")
    return [record.getMessage() for record in ours if record.levelname == "WARNING"]


def planned_bytes(model, capsys):
    capsys.readouterr()
    assert main(["plan", str(model), "--device", "cpu", "--json"]) == 0
    return json.loads(capsys.readouterr().out)["weights_bytes"]


@pytest.mark.parametrize("family", TABLES)
@pytest.mark.parametrize("head", ["other", "other in its last value", "equal", "alone"])
def test_a_stored_head_is_used_and_planned_although_it_is_tied(copy, family, head, capsys, caplog):
    model = copy(family, tie_word_embeddings=True)
    tied = planned_bytes(model, capsys)
    stored = load_file(model / "model.safetensors")[TABLES[family]].copy()
    if head == "other":
        stored = stored[::-1].copy()
    stored[-1, -1] += 3 * ("last" in head)
    add_tensors(model, {"lm_head.weight": stored})
    if head == "alone":
        add_tensors(model, {TABLES[family]: None})
    assert_as_transformers(model)
    assert len(warnings(caplog)) == ("other" in head)
    planned = planned_bytes(model, capsys)
    if "other" in head:
        edit_json(model / "config.json", tie_word_embeddings=False)
        assert tied < planned == planned_bytes(model, capsys)
    else:
        assert planned == tied


@pytest.mark.exhaustive
@pytest.mark.parametrize("flag", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_ranks_use_the_stored_head_too(copy, flag):
    model = copy()
    edit_json(model / "config.json", tie_word_embeddings=True)
    assert_as_transformers(model, **{flag: 2})


def test_a_head_that_is_neither_tied_nor_stored_is_refused_by_plan_and_start(copy, capsys):
    model = copy()
    add_tensors(model, {"lm_head.weight": None})
    with pytest.raises(OctavoError, match=r"lacks the tensor lm_head.*tie_word_embeddings"):
        load(model)
    assert main(["plan", str(model)]) == 2
    load(model, hf_overrides={"tie_word_embeddings": True})


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        ({BIAS.format(i): np.ones(132, "f4") for i in (0, 1)}, "q_proj.bias' and 1 like it"),
        ({"lm_head.bias": np.ones(211, "f4")}, "lm_head.bias"),
        ({"model.layers.2.input_layernorm.weight": np.ones(90, "f4")}, "layers.2"),
        ({"model.layers.0.self_attn.q_norm.weight": np.ones(22, "f4")}, "q_norm"),
        ({"model.layers.0.mlp.up_proj.weight_scale": np.ones(1, "f4")}, "weight_scale"),
        ({BIAS.format(0): np.zeros(132, "f4")}, None),
        ({"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(11, "f4")}, None),
    ],
)
def test_a_tensor_without_a_use_is_named_unless_it_is_harmless(copy, tensors, named, caplog):
    model = copy()
    add_tensors(model, tensors)
    assert_as_transformers(model)
    assert [named in line for line in warnings(caplog)] == [True] * bool(named)


def test_a_tensor_that_is_stored_twice_and_a_file_that_is_not_read_are_named(copy, caplog):
    model = copy()
    add_tensors(model, {"norm.weight": np.ones(90, "f4")})
    for name in ("adapter_model", "consolidated"):
        save_file({"a": np.ones(1)}, model / f"{name}.safetensors")
    load(model)
    twice, unread = warnings(caplog)
    assert "norm.weight" in twice
    assert unread.endswith(": 'adapter_model.safetensors'")


@pytest.mark.parametrize("model", [SMOL, GPT2])
def test_published_models_have_nothing_to_warn_of(model, caplog):
    load(model, skip_tokenizer_init=True, max_model_len=64, max_num_batched_tokens=64)
    assert [line for line in warnings(caplog) if "hub" not in line] == []


@pytest.mark.parametrize(
    ("family", "config", "named"),
    [
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4.0}}, None),
        ("qwen2", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, None),
        ("llama", {"rope_parameters": LINEAR | {"type": "yarn"}}, None),
        ("llama", {"rope_parameters": {"rope_type": "default", "type": "linear"}}, None),
        ("llama", {"rope_parameters": LINEAR, "rope_scaling": {"type": "yarn", "factor": 4}}, None),
        ("llama", {"rope_parameters": {"factor": 2.0}}, "'factor'"),
        ("llama", {"rope_parameters": LINEAR | {"alpha": 9}}, "'alpha'"),
        ("llama", {"rope_theta": 500.0}, "rope_theta is 500"),
        ("llama", {"hidden_act": "gelu_accurate"}, None),
        ("llama", {"sliding_window": 8}, "'sliding_window'"),
        ("llama", {"final_logit_softcapping": 3.0, "scale_emb": 12}, "capping', 'scale_emb'"),
        ("llama", {"rope_interleaved": True}, "'rope_interleaved'"),
        ("llama", {"model_type": "mistral", "sliding_window": 8}, "runs as MistralForCausalLM"),
        ("mistral", {"attention_bias": True}, "'attention_bias'"),
        ("mistral", {"sliding_window": 8, "layer_types": ["full_attention"] * 2}, None),
        ("qwen2", {"sliding_window": 8, "attention_bias": True}, None),
        ("qwen3", {}, None),
        ("gpt2", {"num_attention_heads": 5}, None),
    ],
)
def test_a_config_means_what_it_does_to_transformers(copy, family, config, named, caplog):
    model = copy(family)
    edit_json(model / "config.json", **config)
    assert_as_transformers(model)
    assert [named in line for line in warnings(caplog)] == [True] * bool(named)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"attention_chunk_size": 8}, "attention_chunk_size"),
        ({"per_layer_config": {"0": {"hidden_act": "relu"}}}, "per_layer_config"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"rope_parameters": {"full_attention": LINEAR}}, "full_attention"),
        ({"hidden_act": "mish"}, "mish"),
    ],
)
def test_arithmetic_that_octavo_lacks_is_refused_by_name(copy, config, named):
    with pytest.raises(OctavoError, match=named):
        load(copy("qwen2"), hf_overrides=config)


def test_dynamic_rotary_scaling_ends_where_it_would_set_in(copy):
    overrides = {"rope_scaling": {"type": "dynamic", "factor": 4.0}}
    with pytest.raises(OctavoError, match=r"1,?024"):
        load(copy(), hf_overrides=overrides, max_model_len=1025)


@pytest.mark.parametrize("layout", ["old index", "old shards", "lone", "no index", "named"])
def test_the_right_files_are_read(copy, random_model, layout):
    model, single = copy(), "model.safetensors"
    shards = random_model(shard_size="100KB")
    others = random_model("qwen2", shard_size="100KB")
    if layout == "old index":
        shutil.copy(others / f"{single}.index.json", model)
    elif layout == "old shards":
        for file in others.glob("model*"):
            shutil.copy(file, model)
    elif layout == "no index":
        (model / single).unlink()
        for file in shards.glob("*.safetensors"):
            shutil.copy(file, model)
    else:
        (model / single).rename(model / "gptq_model-8bit-128g.safetensors")
        (model / "._gptq_model-8bit-128g.safetensors").write_text("from macOS")
    if layout == "named":
        shutil.copy(random_model("qwen2") / single, model)
        edit_json(model / "config.json", transformers_weights="gptq_model-8bit-128g.safetensors")
    assert score(load(model), TOKENS).tolist() == score(load(random_model()), TOKENS).tolist()


@pytest.mark.parametrize("names", [("4bit", "8bit"), ("model-00001-of-00002",)])
def test_files_that_leave_a_choice_or_a_gap_are_named(copy, names):
    model = copy()
    for name in names:
        shutil.copy(model / "model.safetensors", model / f"{name}.safetensors")
    (model / "model.safetensors").unlink()
    with pytest.raises(OctavoError, match=f"{names[0]}.*Rename"):
        load(model)


def test_a_link_to_nothing_is_not_an_absent_file(copy):
    model = copy()
    (model / "generation_config.json").unlink()
    (model / "generation_config.json").symlink_to("../../blobs/0")
    with pytest.raises(OctavoError, match=r"generation_config\.json is a link to nothing"):
        load(model)
