"""Plans for the tests, and processes in which libtpu may be loaded."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from octavo import models
from octavo.models.blocks import Traced
from octavo.models.registry import Family
from octavo.planning.planner import make_plan
from octavo.spec.config import Naming
from octavo.spec.devices import CHIPS
from octavo.spec.fields import Fields
from octavo.spec.formats import CACHE_DTYPES, KeyStatistics, KVFormat
from octavo.spec.options import EngineOptions
from octavo.spec.weights import Role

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
_GEMMA4 = {
    "model_type": "gemma4_text",
    "dtype": "bfloat16",
    "attention_k_eq_v": True,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 0,
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
}
# The shapes of large models, and the v6e chips that each takes.
LARGE = {
    "gpt-oss-20b": (
        {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
        | {"hidden_size": 2880, "intermediate_size": 2880, "vocab_size": 201088}
        | {"num_hidden_layers": 24, "num_attention_heads": 64, "num_local_experts": 32},
        1,
    ),
    "qwen3-30b-a3b": (
        {"model_type": "qwen3_moe", "dtype": "bfloat16", "vocab_size": 151936, "head_dim": 128}
        | {"hidden_size": 2048, "intermediate_size": 6144, "moe_intermediate_size": 768}
        | {"num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
        | {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
        4,
    ),
    "gemma-4-26b-a4b": (
        _GEMMA4
        | {"hidden_size": 2816, "intermediate_size": 2112, "num_hidden_layers": 30}
        | {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2}
        | {"enable_moe_block": True, "moe_intermediate_size": 704}
        | {"num_experts": 128, "top_k_experts": 8},
        2,
    ),
    "gemma-4-31b-nvfp4": (
        _GEMMA4
        | {"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 60}
        | {"num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4}
        | {
            "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}
            | {"ignore": ["*self_attn*"]}
        },
        2,
    ),
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False, "desc_act": True}
_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
# A chip, settings and options for Qwen3's experts.
OTHER_EXPERTS = [
    ("v4", {"quantization_config": GPTQ}, {}),
    ("v5e", {}, {"dtype": "float16"}),
    ("v5p", {}, {"quantization": "int8", "dtype": "float32"}),
    ("v6e", {}, {"quantization": "fp8"}),
    ("v7x", {"quantization_config": _FP8}, {}),
]
_LOOPBACK_ONLY = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def case(*values, quick):
    """Parameters that only `make test-tpu` runs, unless they are `quick`."""
    return pytest.param(*values, marks=() if quick else pytest.mark.exhaustive)


def heads(query, kv, size):
    """Settings for one layer with these heads."""
    counts = {"num_attention_heads": query, "num_key_value_heads": kv}
    return counts | {"head_dim": size, "num_hidden_layers": 1, "vocab_size": 1024}


def plan_for(device, settings=None, model=LLAMA_8B, **flags):
    """For a model, with some of its settings changed."""
    config = models.read_config(model | (settings or {}), "model")
    return make_plan(EngineOptions("model", device=device, **flags), config, CHIPS[device].device)


def beside(plan, other):
    """A plan of one layer, with a layer of `other` heads before it in each block and store."""

    def trace(g, _):
        x, specs = g.embed("tokens", 16, 16), (other, plan.config.specs[0])
        for index in g.layers("layers", 2):
            spec = specs[index]
            qkv = g.split(g.linear(x, Role.QKV, ["qkv"], spec.sections), spec.sections)
            x = g.linear(g.attention(qkv, spec), Role.OUT, ["out"], (16,))
        return Traced(g.logits(x, 16), plan.max_model_len, False)

    config = models.trace(Family("Test", trace), Fields({}, "test"), "Test", Naming(("",)))
    formats = KVFormat(plan.kv_format.layers * 2)
    groups = tuple(x._replace(layers=(~0, ~1) if x.fine else (0, 1)) for x in plan.groups)
    return replace(plan, config=config, kv_format=formats, groups=groups)


def layer_cache(plan, stores):
    """Of the last layer."""
    from octavo.backends.tpu import cache

    last = plan.config.layers - 1
    return cache.Directory(plan).of_layer(last, last, stores, cache.constants(plan))


def layer_tables(plan, writes, segments):
    """Of the last layer."""
    import jax

    from octavo.backends.tpu import cache

    last, arrays = plan.config.layers - 1, jax.tree.map(jax.numpy.asarray, (writes, segments))
    return cache.Directory(plan).tables(last, last, *arrays)


def random_statistics(spec, rope, random):
    mean, balance = random.normal(size=(2, spec.kv_heads, spec.head_size)).astype(np.float32)
    if rope:
        balance[:, rope.pairs[0]] = balance[:, rope.pairs[1]]
    return KeyStatistics(mean.tobytes(), np.exp(balance / 4).tobytes())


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
    """Each case is the keywords of `plan_for`, perhaps with `tiles`, a `window` and `sinks`."""
    tests = str(Path(__file__).parents[1])
    done = python("-m", "tpu.compile_kernels", stdin=json.dumps(cases), PYTHONPATH=tests)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
