"""A checkpoint's static scales for an FP8 cache."""

import numpy as np
import pytest
from accuracy.rig import SMALL, Oracle, edited, fp8
from support import SMOL, load, random_tokens, score

from octavo import OctavoError
from octavo.checkpoint.scales import with_scales
from octavo.planning.inputs import gather
from octavo.planning.planner import make_plan
from octavo.spec.options import EngineOptions

SCHEME = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "float", "num_bits": 8}}
TOKENS = random_tokens(48)


def with_tensors(model, folder, scales, layers=4, **config):
    """`scales` has values by name for every layer, and by (layer, name) for one; None for none."""

    def change(tensors):
        for layer in range(layers):
            for name in filter(lambda key: isinstance(key, str), scales):
                if (value := scales.get((layer, name), scales[name])) is not None:
                    tensors[f"model.layers.{layer}.self_attn.{name}"] = np.array(value, np.float32)

    return edited(model, folder, change, **config)


def planned_scales(model, **flags):
    options = EngineOptions(model=model, **flags)
    source, inputs = gather(options)
    return with_scales(options, make_plan(*inputs), source).kv_scales


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("scales", "k", "v"),
    [
        ({"k_scale": 0.005, "v_scale": [0.003]}, [0.005], [0.003]),
        (
            {"k_scale": [[[0.05]], [[0.004]]], "v_scale": [0.003, 0.02]},
            [0.05, 0.004],
            [0.003, 0.02],
        ),
        ({"k_proj.k_scale": 0.005, "v_proj.v_scale": 0.02}, [0.005], [0.02]),
        ({"k_proj.output_scale": 0.05, "v_proj.output_scale": 0.003}, [0.05], [0.003]),
        ({"kv_scale": 0.005}, [0.005], [0.005]),
    ],
)
def test_scales_are_used_in_each_spelling(random_model, tmp_path, caplog, device, scales, k, v):
    import torch

    plain = random_model(**SMALL)
    model = with_tensors(plain, tmp_path, scales, quantization_config=SCHEME)
    ours = score(load(model, dtype="float32", device=device, skip_tokenizer_init=True), TOKENS)
    assert f"KV cache scales: from the tensors self_attn.{next(iter(scales))}" in caplog.text

    def gap(k, v):
        k, v = (torch.tensor(each)[:, None, None] for each in (k, v))
        rows = oracle.logprobs(TOKENS, lambda layer, x, y: (fp8(x, k), fp8(y, v)))
        return np.abs(ours - rows[np.arange(len(ours)), TOKENS[1:]]).mean()

    oracle = Oracle(plain)
    assert gap(k, v) < gap([1.0], [1.0]) / 20


@pytest.mark.parametrize(
    ("broken", "problem"),
    [
        ({(2, "k_scale"): None, (2, "v_scale"): None}, "layer 2: it has no scale for K"),
        ({(3, "v_scale"): None}, "layer 3: it has no scale for V"),
        ({(1, "k_scale"): 0}, "layer 1: .*k_scale holds 0,"),
        ({(1, "v_scale"): np.nan}, "layer 1: .*v_scale holds nan"),
        ({(0, "v_scale"): [0.1, -0.1]}, "layer 0: .*holds -0.1"),
        ({(0, "k_scale"): np.inf}, "layer 0: .*holds inf"),
        ({(0, "k_scale"): [1, 1, 1]}, "layer 0: .*has 3 values"),
    ],
)
def test_broken_scales_are_refused_by_layer(random_model, tmp_path, broken, problem):
    model = with_tensors(
        random_model(**SMALL), tmp_path, {"k_scale": 0.05, "v_scale": 0.02} | broken
    )
    with pytest.raises(OctavoError, match=f"{problem}.*--kv-cache-dtype int8"):
        load(model, kv_cache_dtype="fp8", skip_tokenizer_init=True)
    load(model, kv_cache_dtype="int8", skip_tokenizer_init=True)


def test_scales_apply_to_static_sides_only_and_double_for_fnuz(random_model, tmp_path):
    scales = {"k_scale": 0.5, "v_scale": 0.25, (0, "k_scale"): None}
    model = with_tensors(random_model(**SMALL), tmp_path, scales)
    flags = {"kv_cache_dtype": "k=fp8,v=fp8_per_token_head", "kv_cache_dtype_skip_layers": [0]}
    assert planned_scales(model, **flags)[:2] == (((1, 1), (1, 1)), ((0.5, 0.5), (1, 1)))
    flags |= {"kv_cache_dtype": "fp8", "device": "mi300x"}
    assert planned_scales(model, **flags)[1] == ((1, 1), (0.5, 0.5))


def test_a_scheme_without_its_scales_gets_a_warning(random_model, tmp_path, caplog):
    assert planned_scales(random_model(**SMALL), kv_cache_dtype="fp8") == ()
    assert planned_scales(edited(random_model(**SMALL), tmp_path, quantization_config=SCHEME)) == ()
    said = [each.levelname for each in caplog.records if "scales: 1.0" in each.message]
    assert said == ["INFO", "WARNING"]


@pytest.mark.exhaustive
def test_smollm2_uses_its_scales(tmp_path, caplog):
    scales = {"k_scale": 0.05, "v_scale": 0.02}
    model = with_tensors(SMOL, tmp_path, scales, layers=30, quantization_config=SCHEME)
    llm = load(model, dtype="float32")
    assert "from the tensors self_attn.k_scale and self_attn.v_scale" in caplog.text
    tokens = llm.get_tokenizer().encode("The ferry left at ten past six, and she missed it. " * 4)
    ours, oracle = score(llm, tokens), Oracle(SMOL)

    def gap(k, v):
        rows = oracle.logprobs(tokens, lambda layer, x, y: (fp8(x, k), fp8(y, v)))
        return np.abs(ours - rows[np.arange(len(ours)), tokens[1:]]).mean()

    assert gap(0.05, 0.02) < gap(1, 1) / 2
