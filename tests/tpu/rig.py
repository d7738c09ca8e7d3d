"""Plans for the tests, and processes in which libtpu may be loaded."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from octavo import models
from octavo.planning.planner import make_plan
from octavo.spec.devices import CHIPS
from octavo.spec.formats import CACHE_DTYPES
from octavo.spec.options import EngineOptions

TPUS = ["tpu-v4", "tpu-v5e", "tpu-v5p", "tpu-v6e", "tpu-v7x"]
ENCODINGS = list(CACHE_DTYPES)
OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
NEEDS_LIBTPU = pytest.mark.skipif(
    not importlib.util.find_spec("libtpu"), reason="libtpu is not installed"
)
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "max_position_embeddings": 131072,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-05,
    "rope_scaling": {
        "factor": 8.0,
        "high_freq_factor": 4.0,
        "low_freq_factor": 1.0,
        "original_max_position_embeddings": 8192,
        "rope_type": "llama3",
    },
    "rope_theta": 500000.0,
    "torch_dtype": "bfloat16",
    "vocab_size": 128256,
}
_LOOPBACK_ONLY = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def case(*values, quick):
    """Parameters that only `make test-tpu` runs, unless they are `quick`."""
    return pytest.param(*values, marks=() if quick else pytest.mark.exhaustive)


def heads(query, kv, size):
    """Settings for one layer with these heads."""
    counts = {"num_attention_heads": query, "num_key_value_heads": kv}
    return counts | {"head_dim": size, "num_hidden_layers": 1, "vocab_size": 1024}


def plan_for(device, settings=None, **flags):
    """For Llama-3.1-8B, with some of its settings changed."""
    config = models.read_config(LLAMA_8B | (settings or {}), "model")
    return make_plan(EngineOptions("model", device=device, **flags), config, CHIPS[device].device)


@functools.cache
def _isolation():
    try:
        subprocess.run([*_LOOPBACK_ONLY, "true"], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return []
    return _LOOPBACK_ONLY


def python(*arguments, stdin=None, **variables):
    """Runs Python with libtpu's switches set and, where the system allows it, with no network."""
    command = [*_isolation(), sys.executable, *map(str, arguments)]
    environment = os.environ | OFFLINE | {"HF_HUB_OFFLINE": "1"} | variables
    return subprocess.run(
        command, input=stdin, env=environment, capture_output=True, text=True, timeout=900
    )


def compile_kernels(cases):
    """Each case is the keywords of `plan_for`, perhaps with `tiles` and a `window`."""
    tests = str(Path(__file__).parents[1])
    done = python("-m", "tpu.compile_kernels", stdin=json.dumps(cases), PYTHONPATH=tests)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
