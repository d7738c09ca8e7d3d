"""What sentence-transformers saves, and its older layouts, against its own results."""

import json
import shutil

import numpy as np
import pytest
from pooling.rig import assert_close, pool, start
from support import edit_json

TEXTS = ["token_5", "token_8 token_100 token_17 token_8", " ".join(["token_44 token_9"] * 20)]


def parts():
    from sentence_transformers.sentence_transformer import modules

    return modules


def save(model, folder):
    """With weights that no module could do without."""
    for module in list(model)[1:]:
        for parameter in module.parameters():
            parameter.data.normal_(0, 0.2)
    model.save(str(folder), create_model_card=False)
    return folder


def embedder(base, *modules, **settings):
    from sentence_transformers import SentenceTransformer

    first = parts().Transformer(str(base), max_seq_length=64)
    return SentenceTransformer(modules=[first, *modules], device="cpu", **settings)


def tokens_of(model, inputs):
    return [model.preprocess([each])["input_ids"][0].tolist() for each in inputs]


def check(model, folder, **flags):
    engine = start(folder, **flags)
    assert_close(pool(engine, tokens_of(model, TEXTS)), model.encode(TEXTS))
    return engine.plan


@pytest.fixture(scope="module")
def dense(saved, tmp_path_factory):
    m = parts()
    model = embedder(saved(), m.Pooling(88, "mean"), m.Dense(88, 40), m.Normalize())
    return model, save(model, tmp_path_factory.mktemp("dense"))


@pytest.fixture
def copy(dense, tmp_path):
    return shutil.copytree(dense[1], tmp_path / "copy")


@pytest.mark.parametrize("mode", ["cls", "mean", "lasttoken"])
def test_each_mode_and_the_length(saved, tmp_path, mode):
    model = embedder(saved(), parts().Pooling(88, mode))
    assert check(model, save(model, tmp_path)).max_model_len == 64


def test_a_longer_length_can_be_asked_for(dense):
    assert check(*dense, max_model_len=200).max_model_len == 200


def test_every_module_in_a_row(saved, tmp_path):
    import torch

    m = parts()
    modules = [
        m.Pooling(88, "cls"),
        m.Dense(88, 50, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        m.Normalize(),
        m.Dropout(),
        m.Dense(50, 50, activation_function=torch.nn.ReLU(), use_residual=True),
        m.LayerNorm(50),
        m.Dense(50, 30, activation_function=None),
        m.Normalize(),
    ]
    model = embedder(saved(), *modules, truncate_dim=12)
    assert check(model, save(model, tmp_path)).config.pooler.width == 12


def test_a_decoder_with_these_files_pools_unless_asked_to_generate(saved, tmp_path):
    base = saved("qwen3", "ForCausalLM", tie_word_embeddings=True)
    model = embedder(base, parts().Pooling(88, "lasttoken"), parts().Normalize())
    edit_json(save(model, tmp_path) / "config.json", architectures=["Qwen3ForCausalLM"])
    check(model, tmp_path)
    assert start(tmp_path, runner="generate").plan.config.pooler is None


def test_the_old_layout_as_an_editor_saved_it(dense, copy):
    listed = json.loads((copy / "modules.json").read_text())
    for each in listed:
        each["type"] = "sentence_transformers.models." + each["type"].rpartition(".")[2]
    modes = {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
    files = {
        "modules.json": listed,
        "1_Pooling/config.json": {"word_embedding_dimension": 88, **modes},
        "sentence_bert_config.json": {"max_seq_length": 50, "do_lower_case": True},
    }
    for name, value in files.items():
        (copy / name).write_text(json.dumps(value, indent=2), "utf-8-sig", newline="\r\n")
    shutil.rmtree(copy / "3_Normalize")
    (copy / "config_sentence_transformers.json").unlink()
    plan = check(dense[0], copy)
    assert (plan.max_model_len, plan.config.pooler.lower_case) == (50, True)


def test_the_default_prompt(copy):
    settings = {"prompts": {"query": "q: ", "document": "d: "}, "default_prompt_name": "document"}
    edit_json(copy / "config_sentence_transformers.json", **settings)
    assert start(copy).plan.config.pooler.prompt == "d: "
    edit_json(copy / "1_Pooling/config.json", include_prompt=False)
    with pytest.raises(ValueError, match="include_prompt is false"):
        start(copy)


def test_dimensions_are_cut_before_they_are_normalized(dense):
    model, folder = dense
    cut = model.encode(TEXTS)[:, :7]
    engine = start(folder, pooler_config={"dimensions": 7})
    assert_close(pool(engine, tokens_of(model, TEXTS)), cut / np.linalg.norm(cut, axis=1)[:, None])


def test_dummy_weights_need_no_files_of_weights(copy):
    for path in copy.rglob("*.safetensors"):
        path.unlink()
    [found] = pool(start(copy, load_format="dummy"), [[5, 6]])
    assert np.linalg.norm(found) == pytest.approx(1)
    assert found.shape == (40,)


@pytest.mark.parametrize("kind", ["classifier", "raw", "dense", "logits"])
def test_cross_encoders(saved, tmp_path, kind):
    import torch
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder.modules import LogitScore

    m = parts()
    if kind == "dense":
        last = m.Dense(88, 1, activation_function=None, module_output_name="scores")
        modules = [m.Transformer(str(saved("modernbert"))), m.Pooling(88, "cls"), last]
    elif kind == "logits":
        base = str(saved("qwen3", "ForCausalLM"))
        modules = [m.Transformer(base, transformer_task="text-generation"), LogitScore(70, 9)]
    else:
        base = str(saved("roberta", "ForSequenceClassification", num_labels=1))
        modules = [m.Transformer(base, transformer_task="sequence-classification")]
    activation = torch.nn.Identity() if kind == "raw" else None
    model = CrossEncoder(modules=modules, device="cpu", activation_fn=activation)
    pairs = [(TEXTS[1], each) for each in TEXTS]
    found = pool(start(save(model, tmp_path)), tokens_of(model, pairs))
    assert_close(found, model.predict(pairs)[:, None])


def _listing(index, **changes):
    def change(folder):
        listed = json.loads((folder / "modules.json").read_text())
        listed[index] |= changes
        (folder / "modules.json").write_text(json.dumps(listed))

    return change


def _setting(file, **changes):
    return lambda folder: edit_json(folder / file, **changes)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (_listing(2, type="sentence_transformers.models.LSTM"), "lacks the module.*LSTM"),
        (_listing(2, type="custom.Dense"), "lacks the module.*custom.Dense"),
        (_listing(2, path="../2_Dense"), "not the name of a sub-folder"),
        (_listing(0, path="0_Transformer"), "in the model's own folder"),
        (_listing(1, type="sentence_transformers.models.Dense"), "needs Pooling once"),
        (_setting("1_Pooling/config.json", pooling_mode="max"), "lacks the pooling mode.*max"),
        (_setting("1_Pooling/config.json", pooling_mode=["cls", "mean"]), "cls and mean"),
        (_setting("2_Dense/config.json", in_features=87), "in_features must be 88"),
        (_setting("2_Dense/config.json", out_features=41), "has the shape"),
        (_setting("2_Dense/config.json", activation_function="torch.nn.Mish"), "Mish"),
        (_setting("2_Dense/config.json", module_input_name="token_embeddings"), "after pooling"),
        (_setting("config_sentence_transformers.json", model_type="SparseEncoder"), "Sparse"),
        (
            _setting(
                "config_sentence_transformers.json", prompts={"a": 1}, default_prompt_name="a"
            ),
            "a must be text.*use another model",
        ),
        (lambda folder: (folder / "1_Pooling/config.json").unlink(), "lacks 1_Pooling/config"),
        (lambda folder: (folder / "2_Dense/model.safetensors").unlink(), "save it again"),
        (lambda folder: (folder / "modules.json").write_text("[]"), "must list 1 to"),
        (lambda folder: (folder / "modules.json").write_text("[{"), "not valid JSON"),
    ],
)
def test_what_octavo_lacks_is_refused_by_name(copy, change, words):
    change(copy)
    with pytest.raises(ValueError, match=words):
        start(copy)
