"""Adapters over quantized weights, whose channels loading may rescale or reorder."""

import json

import numpy as np
import pytest
from lora.rig import CHIPS, LINEAR, adapted, assert_like_peft, engine, make, scores
from models.matrix import every_model
from tpu.conftest import _own_compilation_cache  # noqa: F401
from weights.made import FIXTURES, MIXTURES, NAMES, config_of, expected, few
from weights.test_balance import unrounded  # noqa: F401

from octavo.backends.reference.weights import dequantize
from octavo.checkpoint.files import TensorFiles
from octavo.checkpoint.source import Source
from octavo.checkpoint.tensors import _Parts
from octavo.graph.sharding import weight_table

slow = pytest.mark.exhaustive
DENSE = [name for name in NAMES if name not in MIXTURES]


@every_model("llama, tied and biased", "phi3", "qwen2_moe")
@pytest.mark.usefixtures("unrounded")
def test_balancing_for_int4_changes_no_logprob(random_model, name, tmp_path):
    model, made = adapted(random_model, name, tmp_path)
    with engine(model, "reference", quantization="int4") as llm:
        found, plain = scores(llm, [made.request, None])
    assert_like_peft(found, made, plain)


@pytest.mark.parametrize("device", ["cpu", *(pytest.param(each, marks=slow) for each in CHIPS)])
@pytest.mark.parametrize("method", few(["int4", "int8", "fp8"], "int4"))
def test_formats_at_load_match_the_reference(random_model, tmp_path, method, device):
    model, made = adapted(random_model, "llama", tmp_path)
    found = []
    for each in (device, "reference"):
        with engine(model, each, quantization=method) as llm:
            found += scores(llm, [made.request])
    np.testing.assert_allclose(*found, atol=2e-4)


def unpacked(name):
    """A checkpoint in Transformers, with each matrix in float32 and in its stored order."""
    import torch
    import transformers

    folder = FIXTURES / name
    raw = json.loads((folder / "config.json").read_text())
    raw.pop("quantization_config", None)
    settings = transformers.AutoConfig.for_model(**raw)
    model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.float32).eval()
    config = config_of(folder)
    table = weight_table(config)
    own = {config.naming.source(key): each for key, each in model.named_parameters()}
    parts = _Parts(TensorFiles(Source(str(folder)), config.naming), config, table)
    for weight, part in ((w, part) for w in table for part in w.parts):
        rows = np.arange(part.rows)
        if stored := config.quantization and config.quantization.storage.get(part.source):
            values = dequantize(parts.quantized(weight, part, stored.format, rows), stored.format)
        else:
            values = parts.plain(weight, part, rows)
        own[part.source].data = torch.tensor(
            (values.T if weight.transposed else values).astype("f")
        )
    return model


def check_checkpoint(name, folder, device="cpu", **flags):
    targets = ["c_attn", "c_proj", "c_fc"] if "gpt2" in name else LINEAR
    made = make(unpacked(name), folder, target_modules=[*targets, "lm_head"])
    tokens = expected(name)["tokens"]
    with made.model.disable_adapter():  # the oracle's base is the tool's own
        wanted = made.score(tokens)
    np.testing.assert_allclose(wanted, expected(name)["logprobs"], atol=0.01)
    flags |= {"max_model_len": 64, "kv_cache_dtype": "float32"}
    with engine(FIXTURES / name, device, **flags) as llm:
        assert_like_peft(*scores(llm, [made.request], tokens), made, wanted, tokens)


@pytest.mark.parametrize("name", few(DENSE, "gptq-int4-act-order", "awq"))
def test_quantized_checkpoints_match_peft(name, tmp_path):
    check_checkpoint(name, tmp_path)


@slow
@pytest.mark.parametrize("name", ["gptq-int4-act-order", "tensors-nvfp4"])
@pytest.mark.parametrize("device", ["cpu", *CHIPS])
@pytest.mark.parametrize("ranks", [1, 2])
def test_quantized_checkpoints_on_ranks_and_chips(name, tmp_path, device, ranks):
    check_checkpoint(name, tmp_path, device, tensor_parallel_size=ranks)
