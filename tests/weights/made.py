"""The checkpoints in `fixtures/`, which `make_fixtures.py` had their own tools write."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import edit_json, load, score

from octavo import models
from octavo.backends.reference.weights import dequantize
from octavo.checkpoint.source import Source
from octavo.checkpoint.tensors import open_weights
from octavo.graph.sharding import weight_table
from octavo.quantization.weight_formats import with_formats

FIXTURES = Path(__file__).parent / "fixtures"
NAMES = sorted(each.name for each in FIXTURES.iterdir())
MIXTURES = [name for name in NAMES if name.endswith(("experts", "gpt-oss"))]
EXACT = {"dtype": "float32", "kv_cache_dtype": "float32"}


def few(names, *quick):
    slow = pytest.mark.exhaustive
    return [name if name in quick else pytest.param(name, marks=slow) for name in names]


def expected(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())


def scores(folder, **flags):
    flags = {"skip_tokenizer_init": True, "kv_cache_memory_bytes": "4M"} | flags
    with load(folder, **flags) as llm:
        return score(llm, expected(NAMES[0])["tokens"])


def assert_as_the_tool(name, folder=None, **flags):
    # The tools' AWQ modules multiply in float16, whatever the model's type.
    tolerance = 0.01 if "awq" in name else 2e-5
    ours = scores(folder or FIXTURES / name, **EXACT | flags)
    np.testing.assert_allclose(ours, expected(name)["logprobs"], rtol=0, atol=tolerance)


def copy(name, tmp_path, **changes):
    """With changes to its `quantization_config`."""
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    edit_json(folder / "config.json", quantization_config=scheme_of(folder) | changes)
    return folder


def scheme_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def edit_tensors(folder, change):
    """`change` edits a dict of torch tensors in place."""
    from safetensors.torch import load_file, save_file

    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def config_of(folder, at_load=None, ranks=1):
    config = models.read_config(Source(str(folder)).config(), str(folder))
    return with_formats(config, at_load, ranks)


def matrices(folder, config, dummy=False, step=10**9):
    """Each weight in float32, read `step` rows at a time. Experts follow each other."""
    read = open_weights(Source(str(folder)), config, dummy)
    return {weight.key: values(read, weight, step) for weight in weight_table(config)}


def values(read, weight, step=10**9):
    spans = [(start, min(start + step, weight.rows)) for start in range(0, weight.rows, step)]
    pieces = [read(member, *span) for member in weight.members for span in spans]
    pieces = [dequantize(each, weight.format) if weight.format else each for each in pieces]
    return np.concatenate(pieces).astype(np.float32)
