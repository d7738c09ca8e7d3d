"""Each family and head against Transformers."""

import json
import shutil

import numpy as np
import pytest
from models.matrix import FAMILIES
from pooling.rig import ENCODERS, assert_close, pool, prompts, slow, start, transformers_rows
from safetensors.numpy import load_file, save_file
from support import edit_json

SEQUENCES, TOKENS = "ForSequenceClassification", "ForTokenClassification"
PROMPTS = prompts(1, 37, 2, 150)
DEVICES = ["reference", "cpu"]


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("head", [slow(""), "ForMaskedLM"])
@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_gives_the_hidden_states_of_transformers(saved, family, head, device, caplog):
    engine = start(folder := saved(family, head), device=device)
    assert not warnings(caplog)
    wanted = [transformers_rows(folder, each) for each in PROMPTS]
    assert_close(pool(engine, PROMPTS, "token_embed"), wanted)
    assert_close(pool(engine, PROMPTS), [each.mean(axis=0) for each in wanted])


@pytest.mark.parametrize(("family", "length"), [("bert", 200), ("roberta", 198)])
def test_every_position_can_be_filled(saved, family, length):
    engine, [tokens] = start(folder := saved(family)), prompts(length)
    assert engine.plan.max_model_len == length
    assert_close(pool(engine, [tokens], "token_embed"), [transformers_rows(folder, tokens)])


@pytest.mark.parametrize("head", [SEQUENCES, TOKENS])
@pytest.mark.parametrize("family", ["bert", "roberta", slow("xlm-roberta"), "modernbert", "qwen3"])
def test_a_classifier_gives_the_logits_of_transformers(saved, family, head, caplog):
    folder = saved(family, head, id2label={0: "low", 1: "middle", 2: "high"})
    engine = start(folder)
    assert not warnings(caplog)
    assert engine.plan.config.pooler.labels == ("low", "middle", "high")
    logits = [transformers_rows(folder, each, head) for each in PROMPTS]
    assert_close(pool(engine, PROMPTS, use_activation=False), logits)
    assert_close(pool(engine, PROMPTS), [np.exp(x) / np.exp(x).sum(-1)[..., None] for x in logits])


@pytest.mark.parametrize(
    ("settings", "function"),
    [
        ({"num_labels": 1}, lambda x: 1 / (1 + np.exp(-x))),
        ({"problem_type": "multi_label_classification"}, lambda x: 1 / (1 + np.exp(-x))),
        ({"problem_type": "regression"}, lambda x: x),
        ({"sentence_transformers": {"activation_fn": "torch.nn.Identity"}}, lambda x: x),
    ],
)
def test_the_config_chooses_the_activation(saved, settings, function):
    folder = saved("bert", SEQUENCES, **settings)
    wanted = [function(transformers_rows(folder, each, SEQUENCES)) for each in PROMPTS]
    assert_close(pool(start(folder), PROMPTS), wanted)


@pytest.mark.parametrize("device", DEVICES)
def test_the_second_text_has_its_own_token_type(saved, device):
    folder, tokens = saved("bert", SEQUENCES, num_labels=1), prompts(9, 30, 5)
    found = pool(start(folder, device=device), tokens, second=7, use_activation=False)
    types = ([int(at >= 7) for at in range(len(each))] for each in tokens)
    pairs = zip(tokens, types, strict=True)
    wanted = [transformers_rows(folder, each, SEQUENCES, token_type_ids=t) for each, t in pairs]
    assert_close(found, wanted)


def test_a_table_with_one_token_type_has_it_for_both_texts(saved):
    engine = start(saved("roberta"))
    assert_close(pool(engine, PROMPTS, second=1), pool(engine, PROMPTS), 0)


def test_modernbert_with_biases_and_the_keys_of_published_configs(saved, tmp_path, caplog):
    biases = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
    model = saved("modernbert", SEQUENCES, classifier_pooling="mean", **biases)
    folder = shutil.copytree(model, tmp_path / "old")
    raw = json.loads((folder / "config.json").read_text())
    del raw["layer_types"], raw["rope_parameters"]
    raw |= {"global_attn_every_n_layers": 2, "global_rope_theta": 300.0, "local_rope_theta": 50.0}
    raw |= {"position_embedding_type": "absolute", "layer_norm_eps": 1e-5, "hidden_act": "silu"}
    (folder / "config.json").write_text(json.dumps(raw))
    found = pool(start(folder), PROMPTS, use_activation=False)
    assert not warnings(caplog)
    assert_close(found, [transformers_rows(folder, each, SEQUENCES) for each in PROMPTS])


def test_norms_under_the_names_that_tensorflow_gave_them(saved, tmp_path):
    folder = shutil.copytree(model := saved("bert", "ForMaskedLM"), tmp_path / "old")
    tensors = load_file(model / "model.safetensors").items()
    old = {
        k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v
        for k, v in tensors
    }
    save_file(old, folder / "model.safetensors")
    assert_close(pool(start(folder), PROMPTS), pool(start(model), PROMPTS), 0)


def test_a_large_bias_on_the_keys_costs_no_precision(saved, tmp_path):
    folder = shutil.copytree(model := saved(), tmp_path / "m")
    tensors = load_file(model / "model.safetensors").items()
    large = {k: v * 500 if k.endswith("key.bias") else v for k, v in tensors}
    save_file(large, folder / "model.safetensors")
    assert_close(
        pool(start(folder), PROMPTS[:3]),
        [transformers_rows(folder, each).mean(axis=0) for each in PROMPTS[:3]],
    )
    found, wanted = (pool(start(each, dtype="bfloat16"), PROMPTS) for each in (folder, model))
    assert_close(found, wanted, 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("device", ["h100", "tpu-v6e"])
@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert", "qwen3"])
def test_accelerators_as_they_are_interpreted(saved, family, device):
    folder, tokens = saved(family, SEQUENCES), prompts(21, 3, 40)
    flags = {"max_model_len": 64, "max_num_batched_tokens": 64, "max_num_seqs": 4}
    engine = start(folder, device=device, interpret=True, **flags)
    wanted = [transformers_rows(folder, each, SEQUENCES) for each in tokens]
    assert_close(pool(engine, tokens, use_activation=False), wanted)


def last_rows(folder):
    rows = [transformers_rows(folder, each)[-1] for each in PROMPTS]
    return [each / np.linalg.norm(each) for each in rows]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("head", "flags"),
    [
        ("", {}),
        ("ForCausalLM", {"runner": "pooling"}),
        ("ForCausalLM", {"convert": "embed"}),
        (SEQUENCES, {"convert": "embed"}),
    ],
)
def test_a_decoder_embeds_by_its_last_token(saved, head, flags, device, caplog):
    engine = start(folder := saved("qwen3", head), device=device, **flags)
    assert not warnings(caplog)
    assert engine.plan.config.graph.head is None
    assert_close(pool(engine, PROMPTS), last_rows(folder))


def test_a_tied_table_may_be_stored_as_the_head(saved, tmp_path):
    model = saved("qwen3", "ForCausalLM", tie_word_embeddings=True)
    folder, tensors = shutil.copytree(model, tmp_path / "m"), load_file(model / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, folder / "model.safetensors")
    assert_close(pool(start(folder, runner="pooling"), PROMPTS), last_rows(model))


@pytest.mark.parametrize("tied", [False, True])
def test_a_decoder_reranks_by_two_tokens(saved, tied, caplog):
    folder = saved("qwen3", "ForCausalLM", tie_word_embeddings=tied)
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["token_9", "token_70"],
        "is_original_qwen3_reranker": True,
    }
    engine = start(folder, hf_overrides=overrides)
    assert not warnings(caplog)
    odds = [np.exp(transformers_rows(folder, each, "ForCausalLM")[-1, [9, 70]]) for each in PROMPTS]
    assert_close(pool(engine, PROMPTS), [each[1:] / each.sum() for each in odds])


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_every_decoder_embeds_and_classifies_by_tokens(random_model, family):
    import torch
    import transformers
    from support import _auto_class

    folder, tokens = random_model(FAMILIES[family][0], **FAMILIES[family][1]), PROMPTS[1]
    oracle = _auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        hidden = oracle.base_model(torch.tensor([tokens]))[0][0].numpy()
        logits = oracle(torch.tensor([tokens])).logits[0, -1, [5, 200, 17]].numpy()
    engine = start(folder, runner="pooling", max_num_batched_tokens=16)
    assert_close(pool(engine, [tokens], "token_embed", use_activation=False), [hidden], 2e-4)
    names = ["token_5", "token_200", "token_17"]
    engine = start(folder, hf_overrides={"classifier_from_token": names})
    assert_close(pool(engine, [tokens], use_activation=False), [logits], 2e-4)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"is_decoder": True}, "only as an encoder"),
        ({"num_attention_heads": 7}, "7 heads do not fit"),
        ({"architectures": ["BertForSequenceClassification"]}, "lacks the tensor classifier"),
        ({"architectures": ["MPNetModel"], "model_type": "mpnet"}, "MPNetModel.*built on BertM"),
    ],
)
def test_what_cannot_run_is_refused(saved, tmp_path, changes, words):
    folder = shutil.copytree(saved(), tmp_path / "m")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=words):
        start(folder)
