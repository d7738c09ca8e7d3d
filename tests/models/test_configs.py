"""Checkpoints as they are published, in older spellings and under wrappers."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
from models.matrix import MODELS
from safetensors.numpy import load_file, save_file
from support import edit_json, load, random_tokens, score, transformers_score
from weights.made import assert_as_the_tool, copy, edit_tensors, expected, scores

from octavo import OctavoError, models
from octavo.graph.builder import Builder
from octavo.models.blocks import attend, project_qkv
from octavo.models.registry import ARCHITECTURES, FAMILIES
from octavo.spec.layers import LayerSpec

TOKENS = random_tokens(90)


@pytest.fixture
def copied(random_model, tmp_path):
    def make(name, change=lambda config: None):
        model_type, settings = MODELS[name]
        folder = shutil.copytree(random_model(model_type, **settings), tmp_path / "copy")
        change(config := json.loads((folder / "config.json").read_text()))
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return make


def assert_as_transformers(folder, tokens=TOKENS, **flags):
    found = score(load(folder, dtype="float32", **flags), tokens)
    np.testing.assert_allclose(found, transformers_score(folder, tokens), atol=2e-4)


def warnings(caplog):
    ours = (each for each in caplog.records if each.name == "octavo")
    return [each.getMessage() for each in ours if each.levelno >= logging.WARNING]


@pytest.mark.parametrize("name", ["llama3 RoPE", "phi", "glm4"])
def test_the_old_spelling_of_rope(copied, name):
    def change(config):
        scaling = config.pop("rope_parameters")
        config |= {"rope_theta": scaling.pop("rope_theta"), "torch_dtype": config.pop("dtype")}
        config["partial_rotary_factor"] = scaling.pop("partial_rotary_factor", 1.0)
        config["rope_scaling"] = {"type": scaling.pop("rope_type"), **scaling}

    assert_as_transformers(copied(name, change))


def test_gemma_3_as_it_was_first_published(copied, caplog):
    def change(config):
        for key in ("rope_parameters", "layer_types", "hidden_activation", "tie_word_embeddings"):
            config["text_config"].pop(key, None)
        config["text_config"] |= {"sliding_window_pattern": 2, "rope_local_base_freq": 50.0}
        config["text_config"]["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
        del config["tie_word_embeddings"]

    assert_as_transformers(folder := copied("gemma3", change))
    assert not warnings(caplog)
    assert load(folder)._offline.plan.max_model_len == 1024


def test_olmo_3_scales_rope_in_its_full_layers_alone(copied):
    def change(config):
        scaling = config.pop("rope_parameters")["full_attention"]
        config |= {"rope_theta": 5e5, "rope_scaling": scaling | {"rope_theta": 5e5}}

    assert_as_transformers(copied("olmo3", change))


def test_longrope_keeps_to_the_trained_length_unless_more_is_asked_for(copied, caplog):
    folder = copied("LongRoPE")
    assert_as_transformers(folder, TOKENS[:31])
    assert "the context is 32 tokens. --max-model-len takes up to 1024" in warnings(caplog)[0]
    assert_as_transformers(folder, max_model_len=100)
    with pytest.raises(OctavoError, match="more than the 1024 positions"):
        load(folder, max_model_len=1025)


@pytest.mark.parametrize("name", ["gemma3", "mistral3", "qwen3_vl"])
@pytest.mark.parametrize("text", ["language_model.model.", "model.language_model."])
def test_a_wrapper_reads_its_text_model_under_either_name_and_nothing_else(
    copied, caplog, name, text
):
    folder = copied(name)
    wanted, tensors = transformers_score(folder, TOKENS), {}
    for key, array in load_file(folder / "model.safetensors").items():
        if "lm_head" in key:
            tensors["language_model." * text.startswith("language") + "lm_head.weight"] = array
        elif "language_model" in key:
            tensors[text + key.rpartition("model.")[2]] = array
        else:
            tensors[key] = np.zeros(3, np.uint8)
    save_file(tensors, folder / "model.safetensors")
    np.testing.assert_allclose(score(load(folder, dtype="float32"), TOKENS), wanted, atol=2e-4)
    assert not warnings(caplog)


@pytest.mark.parametrize(
    "overrides",
    [
        {"text_config": {"max_position_embeddings": 77}},
        {"max_position_embeddings": 77},
        {"max_position_embeddings": 77, "architectures": ["Gemma3ForCausalLM"]},
    ],
)
def test_overrides_reach_into_a_text_config(copied, caplog, overrides):
    assert load(copied("gemma3"), hf_overrides=overrides)._offline.plan.max_model_len == 77
    assert not warnings(caplog)


def test_a_family_may_know_a_module_by_another_name(tmp_path, monkeypatch):
    aliases = (("feed_forward.w2", "mlp.down_proj"), ("tok_embeddings", "embed_tokens"))
    monkeypatch.setitem(FAMILIES, "llama", FAMILIES["llama"]._replace(aliases=aliases))

    def rename(tensors):
        for alias, usual in aliases:
            for key in list(tensors):
                tensors[key.replace(usual, alias)] = tensors.pop(key)

    edit_tensors(folder := copy(name := "gptq-int4-act-order", tmp_path), rename)
    assert_as_the_tool(name, folder)


def test_mistral_3_splits_words_as_it_was_trained_to(copied):
    from tokenizers import Regex, Tokenizer, pre_tokenizers
    from tokenizers.models import WordLevel

    folder = copied("mistral3", lambda config: config.update(transformers_version="4.50.0"))
    words = ["?", "'The", "'T", "he", *map(str, range(100_000))]  # small ones are left alone
    tokenizer = Tokenizer(WordLevel({word: at for at, word in enumerate(words)}, unk_token="?"))
    split = pre_tokenizers.Split(Regex(r"(?i:'t)|\p{L}+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    assert load(folder).get_tokenizer().encode("'The") == [1]


def test_an_unknown_text_model_is_refused_with_the_known_ones(copied):
    folder = copied("mistral3", lambda config: config["text_config"].update(model_type="mamba"))
    with pytest.raises(OctavoError, match=r"text_config.*'mamba', not one of .*llama"):
        load(folder)


def test_a_quantized_text_model_under_a_wrapper(tmp_path):
    folder = copy(name := "gptq-int8", tmp_path)
    text = json.loads((folder / "config.json").read_text())
    outer = {"model_type": "mistral3", "quantization_config": text.pop("quantization_config")}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": text}))

    def wrap(tensors):
        for key in list(tensors):
            tensors[f"language_model.{key}"] = tensors.pop(key)

    edit_tensors(folder, wrap)
    np.testing.assert_allclose(
        scores(folder, dtype="float32"), expected(name)["logprobs"], atol=2e-5
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_matmuls_that_are_stored_fused_keep_their_act_order(tmp_path, ranks):
    import torch

    folder = copy("gptq-int4-act-order", tmp_path)

    def drop_biases(tensors):
        for key in [each for each in tensors if each.endswith(".bias")]:
            del tensors[key]

    def fuse(tensors):
        for fused, names in (("qkv", ["q", "k", "v"]), ("gate_up", ["gate", "up"])):
            for key in [each for each in tensors if f".{names[0]}_proj." in each]:
                parts = [tensors.pop(key.replace(f".{names[0]}_", f".{n}_")) for n in names]
                joined = parts[0] if key.endswith("g_idx") else torch.cat(parts, dim=1)
                tensors[key.replace(f".{names[0]}_", f".{fused}_")] = joined

    edit_tensors(folder, drop_biases)
    edit_json(folder / "config.json", mlp_bias=False)
    apart = scores(folder, dtype="float32")
    edit_tensors(folder, fuse)
    edit_json(folder / "config.json", model_type="phi3", architectures=["Phi3ForCausalLM"])
    found = scores(folder, dtype="float32", tensor_parallel_size=ranks)
    np.testing.assert_allclose(found, apart, atol=2e-5)


def test_of_earlier_layers_a_layer_may_read_only_the_stream():
    g, spec = Builder(), LayerSpec(2, 2, 4, 1.0)
    x, first = g.embed("tokens", 8, 8), None
    for _ in g.layers("layers", 2):
        y = attend(g, project_qkv(g, x, spec), spec, None, 8)
        x = y + (first := first or y)
    with pytest.raises(ValueError, match="layer 1"):
        g.finish(g.logits(x, 8))


def test_an_unknown_architecture_is_refused_with_all_that_the_docs_list():
    with pytest.raises(OctavoError) as refusal:
        models.read_config({"architectures": ["MambaForCausalLM"]}, "m")
    table = (Path(__file__).parents[2] / "docs/families.md").read_text()
    assert all(name in str(refusal.value) and f"`{name}`" in table for name in ARCHITECTURES)
