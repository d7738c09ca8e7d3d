"""Which format each layer gets."""

import re

import pytest
from accuracy.rig import SMALL, as_json, edited, octavo, refusal
from hypothesis import given
from hypothesis import strategies as st
from support import greedy, load

from octavo.spec.formats import (
    CACHE_DTYPES,
    Encoding,
    LayerFormat,
    cache_sides,
    name_layers,
    parse_cache_dtype,
)

QUARK = {"*k_proj": {"output_tensors": {"dtype": "fp8_e4m3"}}}
SCHEMES = [
    {"quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "float", "num_bits": 8}},
    {"quant_method": "modelopt", "kv_cache_scheme": "FP8"},
    {"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"},
    {"quant_method": "modelopt", "quantization": {"kv_cache_quant_algo": "FP8"}},
    {
        "quant_method": "quark",
        "global_quant_config": {"weight": None},
        "kv_cache_quant_config": QUARK,
    },
    {
        "quant_method": "quark",
        "layer_quant_config": QUARK,
        "export": {"kv_cache_group": ["*k_proj"]},
    },
]


def planned(model, flags=""):
    return as_json("plan", model, *flags.split())["kv_cache_dtype"]


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("k=int8,v=int4", "k=int8,v=int4"),
        ("V=INT4", "k=bfloat16,v=int4"),
        ("v=int8,k=int8_per_token_head", "int8"),
        ("k=fp8,v=int8 --device tpu-v6e", "k=fp8_e5m2,v=int8"),
        ("int8 --kv-cache-dtype-skip-layers 3", "int8 except bfloat16 in layer 3"),
        (
            "int4 --kv-cache-dtype-skip-layers 2,3 3 --dtype half",
            "int4 except float16 in layers 2-3",
        ),
    ],
)
def test_keys_values_and_layers_may_differ(random_model, flags, name):
    assert planned(random_model(**SMALL), f"--kv-cache-dtype {flags}") == name


def test_sliding_window_skips_the_layers_that_have_one(random_model):
    window = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 3}
    flags = "--kv-cache-dtype int8 --kv-cache-dtype-skip-layers sliding_window"
    assert planned(random_model("qwen2", **SMALL | window), flags).endswith("bfloat16 in layer 3")
    assert "skips nothing" in as_json("plan", random_model(**SMALL), *flags.split())["warnings"][0]


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        ("--kv-cache-dtype-skip-layers 0 4", "layer 4, which .* from 0 to 3"),
        ("--kv-cache-dtype-skip-layers=-1", "layer numbers from 0"),
        ("--kv-cache-dtype k=int8,k=int4", "as in k=int8,v=int4"),
        ("--kv-cache-dtype k=int8,v=int5", "did you mean int"),
    ],
)
def test_bad_layers_and_sides_are_refused(random_model, flags, fix):
    assert re.search(fix, refusal("plan", random_model(**SMALL), *flags.split()))


def test_the_log_and_the_plan_name_a_mixed_cache(random_model, caplog):
    model = random_model(**SMALL)
    llm = load(model, kv_cache_dtype="k=int8,v=int4", kv_cache_dtype_skip_layers=[0])
    assert len(llm.generate([1, 2], greedy(3))[0].outputs[0].token_ids) == 3
    assert "KV cache: k=int8,v=int4 except bfloat16 in layer 0, " in caplog.text
    flags = ["--kv-cache-dtype", "k=int8,v=int4"]
    tokens = {
        e["kv_cache_dtype"]: e["kv_cache_tokens"] for e in as_json("plan", model, *flags)["formats"]
    }
    assert tokens["int8"] < tokens["k=int8,v=int4"] < tokens["int4"]
    assert "\n* k=int8,v=int4 " in octavo("plan", model, *flags)[1]


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda each: "-".join(each))
def test_auto_follows_the_checkpoints_scheme(random_model, tmp_path, scheme):
    model = edited(random_model(**SMALL), tmp_path, quantization_config=scheme)
    assert planned(model) == planned(model, "--device tpu-v6e") == "fp8_e4m3"
    assert planned(model, "--device mi300x") == "fp8_e4m3fnuz"
    assert planned(model, "--kv-cache-dtype k=bfloat16") == "k=bfloat16,v=fp8_e4m3"


def test_a_cache_that_does_not_fit_is_told_of_int8(random_model):
    flags = ["--kv-cache-memory-bytes", "700K", "--max-model-len", "1024"]
    assert "  --kv-cache-dtype int8\n" in octavo("plan", random_model(**SMALL), *flags)[2]


@given(st.sampled_from(CACHE_DTYPES), st.sampled_from(CACHE_DTYPES))
def test_a_layers_name_can_be_passed_as_the_flag(k, v):
    assert cache_sides(parse_cache_dtype(str(LayerFormat(Encoding(k), Encoding(v))))) == (k, v)


@given(st.sets(st.integers(0, 30), min_size=1))
def test_a_list_of_layers_names_just_those(layers):
    spans = [list(map(int, span.split("-"))) for span in name_layers(layers).split()[1].split(",")]
    assert [i for span in spans for i in range(span[0], span[-1] + 1)] == sorted(layers)
