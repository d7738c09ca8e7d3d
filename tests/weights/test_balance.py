"""How `--quantization int4` moves scales between weights before it rounds them."""

import shutil

import numpy as np
import pytest
from models.matrix import MODELS, every_model
from support import load, random_tokens, score, transformers_score
from tpu.conftest import _own_compilation_cache  # noqa: F401
from weights.made import EXACT, config_of, edit_tensors, matrices

from octavo.checkpoint import balance, tensors
from octavo.spec.weights import Quantized

TOKENS = random_tokens(56)
FLAGS = EXACT | {"kv_cache_memory_bytes": "8M", "max_model_len": 64, "skip_tokenizer_init": True}


@pytest.fixture
def unrounded(monkeypatch):
    """Codes hold the values themselves, which the reference back end takes."""

    def keep(values, format, importance):
        scales = np.ones((len(values), format.groups(values.shape[1])), np.float32)
        return Quantized(values.astype(np.float32), scales)

    monkeypatch.setattr(tensors, "quantize", keep)


def edited(model, tmp_path, change):
    folder = shutil.copytree(model, tmp_path / "model")
    edit_tensors(folder, change)
    return folder


@every_model("llama, tied and biased", "gemma3_text", "phi", "phi3", "qwen3_next", "gpt_oss")
def test_balancing_changes_the_weights_and_not_the_logprobs(random_model, name, unrounded):
    kind, settings = MODELS[name]
    model = random_model(kind, **settings)
    stored, balanced = (matrices(model, config_of(model, method)) for method in (None, "int4"))
    assert any((stored[key] != balanced[key]).any() for key in stored)
    with load(model, device="reference", quantization="int4", **FLAGS) as llm:
        found = score(llm, TOKENS)
    np.testing.assert_allclose(found, transformers_score(model, TOKENS), atol=2e-4)


def test_only_int4_is_balanced(random_model, unrounded):
    stored = matrices(random_model(), config_of(random_model()))
    for method in ("int8", "fp8"):
        np.testing.assert_equal(matrices(random_model(), config_of(random_model(), method)), stored)


@pytest.mark.parametrize(
    ("writer", "readers"),
    [
        ("input_layernorm", ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
        ("post_attention_layernorm", ["mlp.gate_proj", "mlp.up_proj"]),
        ("mlp.up_proj", ["mlp.down_proj"]),
    ],
)
def test_small_weights_on_large_inputs_keep_their_precision(
    random_model, tmp_path, monkeypatch, writer, readers
):
    def skew(tensors):
        tensors[f"model.layers.0.{writer}.weight"][::4] *= 4
        for reader in readers:
            tensors[f"model.layers.0.{reader}.weight"][:, ::4] /= 4

    def error():
        exact, rounded = (product(matrices(folder, config_of(folder, m))) for m in (None, "int4"))
        return np.linalg.norm(rounded - exact) / np.linalg.norm(exact)

    def product(weights):
        """The skewed columns times their inputs' sizes, whatever the scale of each row."""
        first = weights[0, f"{writer.replace('up_proj', 'gate_proj')}.weight"]
        second = weights[0, f"{readers[0]}.weight"]
        sizes = np.linalg.norm(first.reshape(len(first), -1)[-second.shape[1] :], axis=1)
        rows = second * sizes
        return (rows / np.linalg.norm(rows, axis=1, keepdims=True))[:, ::4]

    folder = edited(random_model(), tmp_path, skew)
    balanced = error()
    monkeypatch.setattr(balance, "links", lambda graph: [])
    assert balanced < error() / 3


def test_empty_and_broken_rows_harm_no_others(random_model, tmp_path):
    def damage(tensors):
        tensors["model.layers.0.self_attn.v_proj.weight"].zero_()
        tensors["model.layers.1.self_attn.v_proj.weight"][:, 3] = 0
        tensors["model.layers.0.mlp.up_proj.weight"][5] = 0
        tensors["model.layers.0.mlp.up_proj.weight"][6, 0] = np.nan
        tensors["model.layers.0.mlp.down_proj.weight"][7, 0] = np.inf

    folder = edited(random_model(), tmp_path, damage)
    with np.errstate(invalid="ignore"):
        found = matrices(folder, config_of(folder, "int4"))
    broken = {key: np.unique(np.nonzero(~np.isfinite(x))[0]).tolist() for key, x in found.items()}
    assert {key: rows for key, rows in broken.items() if rows} == {
        (0, "mlp.gate_proj.weight"): [150 + 6],
        (0, "mlp.down_proj.weight"): [7],
    }


def test_experts_are_balanced_alike_in_every_rank_and_stage(random_model):
    kind, settings = MODELS["qwen2_moe"]
    model, found = random_model(kind, **settings), []
    for ranks in ({}, {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}):
        with load(model, quantization="int4", **FLAGS | ranks) as llm:
            found.append(score(llm, TOKENS))
    np.testing.assert_allclose(found[1], found[0], atol=1e-4)
    assert found[2].tolist() == found[0].tolist()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["llama, tied and biased", "qwen2_moe"])
@pytest.mark.parametrize("device", ["h100", "tpu-v6e"])
def test_two_interpreted_chips_match_the_reference(random_model, name, device):
    kind, settings = MODELS[name]
    model = random_model(kind, **settings)
    chips = {"device": device, "interpret": True, "tensor_parallel_size": 2}
    chips |= {"max_num_batched_tokens": 16, "max_num_seqs": 4, "block_size": 16}
    with load(model, quantization="int4", **FLAGS | chips) as llm:
        found = score(llm, TOKENS)
    with load(model, quantization="int4", device="reference", **FLAGS) as llm:
        np.testing.assert_allclose(found, score(llm, TOKENS), atol=2e-4)
