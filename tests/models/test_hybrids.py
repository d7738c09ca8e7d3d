"""Recurrent layers and latent attention with the features that the matrix leaves out."""

import json
import shutil

import numpy as np
import pytest
import torch
from accuracy.rig import as_json, octavo, save_ids
from models.matrix import MODELS
from models.test_matrix import CHIPS, engine
from safetensors.torch import load_file, save_file
from support import (
    FORMATS,
    answer_scores,
    edit_json,
    greedy,
    random_tokens,
    score,
    transformers_score,
)
from tpu.conftest import _own_compilation_cache  # noqa: F401

from octavo import OctavoError, models
from octavo.backends.cpu import kernels
from octavo.checkpoint.tensors import open_weights
from octavo.graph.sharding import weight_table
from octavo.planning.prepare import prepare
from octavo.spec.options import EngineOptions
from octavo.spec.weights import Role

slow = pytest.mark.exhaustive
DEVICES = ["cpu", "reference", *(pytest.param(each, marks=slow) for each in CHIPS)]


@pytest.fixture
def model(random_model, name):
    model_type, settings = MODELS[name]
    return random_model(model_type, **settings)


def on(device, model, **flags):
    if device in CHIPS:
        flags |= {"interpret": True, "max_model_len": 256, "max_num_batched_tokens": 128}
        flags |= {"max_num_seqs": 4, "block_size": 16, "kv_cache_memory_bytes": "4M"}
    return engine(model, device=CHIPS.get(device, device), **flags)


@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h", "lfm2"])
@pytest.mark.parametrize("device", DEVICES)
def test_answers_from_snapshots_match_transformers(model, device):
    """Of an answer, of a prompt's end and of a branch, with several sequences in a step."""
    first = random_tokens(70)
    with on(device, model) as llm:

        def ask(*prompts, count=3):
            outputs = llm.generate(list(prompts), greedy(count, logprobs=0, detokenize=False))
            for prompt, output in zip(prompts, outputs, strict=True):
                [choice] = output.outputs
                wanted = transformers_score(model, prompt + list(choice.token_ids))[-count:]
                np.testing.assert_allclose(answer_scores(choice), wanted, atol=2e-4)
            return prompts[0] + list(outputs[0].outputs[0].token_ids), [
                each.num_cached_tokens for each in outputs
            ]

        whole, _ = ask(first, count=45)
        assert ask([*whole, 5], [*first, 7], [9])[1] == [96, 48, 0]
        other = random_tokens(66, 1)
        assert ask(*(other + random_tokens(30, seed) for seed in (2, 3, 4)))[1] == [0, 0, 64]


@pytest.mark.parametrize("name", ["qwen3_5_text", "granitemoehybrid"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_states_round_alike_however_a_prompt_is_cut(model, dtype):
    def scores(**flags):
        return score(engine(model, mamba_ssm_cache_dtype=dtype, **flags), random_tokens(200))

    whole, wanted = scores(), scores(device="reference")
    assert scores(max_num_batched_tokens=7, cpu_threads=1).tolist() == whole.tolist()
    cost = np.abs(wanted - score(engine(model), random_tokens(200))).mean()
    assert 0 < cost < 0.02
    assert np.abs(whole - wanted).mean() < cost / 2


@slow
@pytest.mark.parametrize("name", ["qwen3_5_text"])
@pytest.mark.parametrize("device", CHIPS)
def test_narrow_states_on_the_chips(model, device):
    with on(device, model, mamba_cache_dtype="bfloat16") as llm:
        found = score(llm, random_tokens(200))
    assert 1e-5 < np.abs(found - transformers_score(model, random_tokens(200))).mean() < 0.02


@pytest.mark.parametrize("name", ["deepseek, unusual"])
@pytest.mark.parametrize("device", [each for each in DEVICES if each != "reference"])
def test_a_latent_is_stored_in_every_format(model, device):
    tokens = random_tokens(60 if device in CHIPS else 300)
    exact = transformers_score(model, tokens)
    for format in [*FORMATS[1:], "k=int4,v=fp8_e5m2"]:
        wanted = score(on("reference", model, kv_cache_dtype=format), tokens)
        with on(device, model, kv_cache_dtype=format) as llm:
            miss = np.abs(score(llm, tokens) - wanted)
        assert np.median(miss) < np.median(np.abs(wanted - exact)) / 5, format


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5_text", "nemotron_h"])
def test_16_bits_on_every_instruction_set(model):
    tokens = random_tokens(300)
    exact = transformers_score(model, tokens)
    for isa in kernels.supported():
        found = score(engine(model, dtype="bfloat16", cpu_isa=isa), tokens)
        assert np.median(np.abs(found - exact)) < 0.02, isa


@pytest.mark.parametrize(("name", "layers"), [("deepseek_v3", 2), ("qwen3_5_text", 1)])
@pytest.mark.parametrize("ranks", [[], pytest.param(["-tp", 2], marks=slow)])
def test_eval_and_calibrate_take_the_layers_that_have_keys(model, layers, tmp_path, ranks):
    tokens, profile = random_tokens(150), tmp_path / "profile.json"
    flags = [model, "--text", save_ids(tmp_path / "ids.jsonl", tokens), "--dtype", "float32"]
    assert octavo("calibrate", *flags, *ranks, "--bits", 7.5, "-o", profile)[0] == 0
    plain, *_, chosen = as_json("eval", *flags, *ranks, "--kv-cache-profile", profile)["formats"]
    assert (chosen["bits"] <= 7.5, len(chosen["error_by_layer"])) == (True, layers)
    for row, settings in ((plain, {}), (chosen, {"kv_cache_profile": str(profile)})):
        served = score(engine(model, **settings), tokens)
        assert row["perplexity"] == pytest.approx(
            np.exp(-served.mean()), rel=1e-3 if ranks else 1e-5
        )


@pytest.mark.parametrize("name", ["deepseek_v3"])
def test_the_check_finds_a_latent_that_fp8_clips(model, tmp_path, caplog):
    folder = shutil.copytree(model, tmp_path / "model")
    tensors = load_file(file := folder / "model.safetensors")
    tensors["model.layers.1.self_attn.kv_a_layernorm.weight"] *= 2000
    tensors["model.layers.1.self_attn.kv_b_proj.weight"] /= 2000
    save_file(tensors, file)
    engine(folder, kv_cache_dtype="fp8")
    assert "The fp8_e4m3 cache damages layer 1:" in caplog.text


@pytest.mark.parametrize("name", ["nemotron_h"])
@pytest.mark.parametrize(("method", "tolerance"), [("int8", 0), ("int4", 1e-6)])
def test_quantizing_at_load_does_not_round_the_time_steps(model, method, tolerance):
    """int4 moves a factor for each column from the norm before them."""
    source, plan = prepare(EngineOptions(str(model), device="cpu", quantization=method))
    table, read = weight_table(plan.config), open_weights(source, plan.config, False)
    norm, gates = (next(w for w in table if w.role is role) for role in (Role.NORM, Role.GATES))
    stored = load_file(model / "model.safetensors")
    expected = stored["backbone.layers.0.mixer.in_proj.weight"][-8:]
    expected = expected * stored["backbone.layers.0.norm.weight"]
    found = read(gates, 0, 8) * read(norm, 0, norm.rows)
    np.testing.assert_allclose(found, expected, rtol=tolerance)


def _block_fp8(weight):
    rows, columns = weight.shape
    scales = torch.rand(-(-rows // 32), -(-columns // 32)) / 400 + 0.002
    each = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[:rows, :columns]
    codes = (weight / each).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * each


def _int4(weight):
    groups = weight.unflatten(1, (-1, 32))
    scales = (groups.abs().amax(2) / 7).bfloat16()
    codes = (groups / scales[..., None]).round().clamp(-8, 7)
    words = ((codes.long() + 8).reshape(len(weight), -1, 8) << 4 * torch.arange(8)).sum(2).int()
    return {"weight_packed": words, "weight_scale": scales}, (codes * scales[..., None]).flatten(1)


def _nvfp4(weight):
    levels, groups = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), weight.unflatten(1, (-1, 16))
    scales = (groups.abs().amax(2) / 6 / 0.001).to(torch.float8_e4m3fn)
    each = scales.float()[..., None] * 0.001
    nearest = ((groups / each).abs()[..., None] - levels).abs().argmin(3)
    codes = (nearest + 8 * (groups < 0)).flatten(1).byte()
    stored = {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": scales}
    stored["weight_scale_2"] = torch.tensor(0.001)
    return stored, (levels[nearest] * groups.sign() * each).flatten(1)


_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
SCHEMES = {
    _block_fp8: {"quant_method": "fp8", "weight_block_size": [32, 32]},
    _int4: {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    | {"config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}}},
    _nvfp4: {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}
_ALIGNED = {"hidden_size": 96, "intermediate_size": 128, "moe_intermediate_size": 64}
_ALIGNED |= {"head_dim": 32, "shared_expert_intermediate_size": 64, "linear_value_head_dim": 32}
_ALIGNED |= {"moe_shared_expert_intermediate_size": 64, "mamba_head_dim": 16, "v_head_dim": 32}
_ALIGNED |= {"kv_lora_rank": 64, "q_lora_rank": 32, "qk_rope_head_dim": 32}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
@pytest.mark.parametrize(
    ("name", "quantize"),
    [
        ("qwen3_next", _block_fp8),
        ("deepseek_v3", _block_fp8),
        ("nemotron_h", _nvfp4),
        pytest.param("deepseek_v3", _int4, marks=slow),
        pytest.param("qwen3_5_moe", _block_fp8, marks=slow),
        pytest.param("qwen3_5_moe", _nvfp4, marks=slow),
    ],
)
def test_the_formats_that_they_are_published_in(random_model, tmp_path, name, quantize, ranks):
    """Transformers runs the same values, unpacked."""
    model_type, settings = MODELS[name]
    base = random_model(model_type, **settings | _ALIGNED)
    packed, plain = (shutil.copytree(base, tmp_path / each) for each in ("packed", "plain"))
    stored, values = (load_file(base / "model.safetensors") for _ in range(2))
    torch.manual_seed(0)
    for key, weight in list(stored.items()):
        if "proj" in key and weight.ndim == 2 and not key.endswith(("_a.weight", "_b.weight")):
            del stored[key]
            tensors, values[key] = quantize(weight)
            stored |= {key.removesuffix("weight") + end: each for end, each in tensors.items()}
    for folder, tensors in ((packed, stored), (plain, values)):
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(packed / "config.json", quantization_config=SCHEMES[quantize])
    with engine(packed, tensor_parallel_size=ranks) as llm:
        assert llm._offline.plan.config.quantization.formats
        found = score(llm, random_tokens(100))
    np.testing.assert_allclose(found, transformers_score(plain, random_tokens(100)), atol=2e-4)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 3}, "no layer of attention"),
        ("qwen3_5_text", {"layer_types": ["full_attention", "conv", 1]}, "has 'conv', not one of"),
        ("qwen3_5_text", {"linear_num_key_heads": 3}, "must be a multiple of linear_num_key_heads"),
        ("qwen3_5_text", {"linear_key_head_dim": 1024}, "from 1 to 256"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 1}, "from 2 to 16"),
        ("nemotron_h", {"time_step_limit": [0, 0.5]}, "does not clip time steps"),
        ("nemotron_h", {"layers_block_type": [], "hybrid_override_pattern": "M*Q"}, "has 'Q'"),
        ("nemotron_h", {"mamba_hidden_act": "gelu"}, "must be silu"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "has only 'sigmoid'"),
        ("deepseek_v3", {"kv_lora_rank": 1024}, "from 1 to 512"),
        ("deepseek_v3", {"model_type": "deepseek_v4", "architectures": []}, "hyper-connections"),
    ],
)
def test_what_cannot_run_is_refused_by_name(model, change, words):
    raw = json.loads((model / "config.json").read_text()) | change
    with pytest.raises(OctavoError, match=words) as error:
        models.read_config(raw, "model")
    assert "\n" not in str(error.value)
