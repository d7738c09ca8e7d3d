"""Plans for recurrent layers and latent attention, at their published sizes."""

import json

import pytest
from models.large import HYBRIDS

from octavo import OctavoError
from octavo.planning.prepare import prepare
from octavo.spec.options import EngineOptions

MIB = 2**20


@pytest.fixture
def published(tmp_path):
    def make(name):
        (tmp_path / "config.json").write_text(json.dumps(HYBRIDS[name]))
        return tmp_path

    return make


@pytest.mark.parametrize("device", [["h100"], ["tpu-v6e", "-tp", 4]])
def test_states_are_planned_beside_the_keys_and_values(octavo, published, device):
    flags = [published("qwen3.5-27b"), "--max-model-len", 32768, "--device", *device]
    plan = octavo.plan(*flags)
    ranks, states = plan["tensor_parallel_size"], plan["state_group"]
    [attention] = plan["kv_cache_groups"]
    assert (len(attention["layers"]), len(states["layers"])) == (16, 48)
    assert attention["bytes_per_sequence"] * ranks == 32768 * 64 * 1024
    assert states["bytes_per_sequence"] * ranks == 144 * MIB + 48 * 3 * 10240 * 4
    share = states["slots"] * states["bytes_per_sequence"] / plan["kv_cache_bytes"]
    assert 0.24 < share < 0.5
    assert 0 < states["max_running"] < states["slots"]
    assert "48 of the layers keep a state in float32" in octavo("plan", *flags)


def test_flags_size_the_states(octavo, published):
    flags = [published("qwen3.5-27b"), "--device", "h100", "--max-model-len", 1024]
    plan = octavo.plan(*flags, "--num-state-slots", 8, "--mamba-ssm-cache-dtype", "bfloat16")
    states = plan["state_group"]
    assert (states["slots"], plan["max_concurrency"]) == (8, 6)
    assert states["bytes_per_sequence"] == 72 * MIB + 48 * 3 * 10240 * 4
    sized = octavo.plan(*flags, "--kv-cache-memory-bytes", "8G")["kv_cache_bytes"]
    assert 8 * 2**30 - 152 * MIB < sized <= 8 * 2**30


def test_a_refusal_names_the_states_and_offers_fewer(published):
    with pytest.raises(OctavoError) as error:
        prepare(
            EngineOptions(
                str(published("qwen3.5-27b")),
                device="h100",
                max_model_len=1024,
                num_state_slots=4096,
            )
        )
    assert "1,024 tokens and 4,096 recurrent states" in str(error.value)
    assert "fits:\n  --num-state-slots 64\n" in str(error.value)


@pytest.mark.parametrize(("format", "size"), [("bfloat16", 1152), ("fp8", 576), ("int4", 324)])
def test_a_latent_alone_is_planned(octavo, published, format, size):
    flags = ["--device", "mi300x", "-tp", 8, "--max-model-len", 4096, "--kv-cache-dtype", format]
    group, *copies = octavo.plan(published("deepseek-v3"), *flags)["kv_cache_groups"]
    assert len(copies) == (2 if format == "int4" else 0)
    assert group["bytes_per_sequence"] == 4096 * 61 * size


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", HYBRIDS)
def test_parameters_are_as_transformers_counts_them(octavo, published, name):
    import torch
    import transformers

    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder := published(name))
        model = transformers.AutoModelForCausalLM.from_config(config)
    biases = sum(x.numel() for key, x in model.named_buffers() if key.endswith("correction_bias"))
    plan = octavo.plan(folder, "--device", "mi300x", "-tp", 8)
    assert plan["parameters"] == model.num_parameters() + biases
