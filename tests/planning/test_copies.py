"""An `int4` cache with its 8-bit copies: what it takes, and what fits."""

import json

import pytest
from accuracy.rig import VERSION_1

from octavo import SamplingParams, models
from octavo.planning.planner import make_plan
from octavo.scheduling.scheduler import Scheduler
from octavo.scheduling.step_limiter import StepLimiter
from octavo.spec.devices import Device
from octavo.spec.options import EngineOptions
from octavo.spec.request import Request

CPU = Device("cpu", "cpu", 2**38)
VALUES = 30 * 3 * 2 * 64  # of a token of SmolLM2-135M


def planned(raw, **flags):
    options = EngineOptions("model", **{"kv_cache_dtype": "int4", "max_model_len": 8192} | flags)
    return make_plan(options, models.read_config(raw, "model"), CPU)


def prefill(plan):
    """The most blocks that the scheduler takes for the longest prompt."""
    scheduler, used = Scheduler(plan, StepLimiter(plan)), []
    scheduler.add((Request("a", [0] * (plan.max_model_len - 1), SamplingParams(), 1, 0),))
    while scheduler.schedule():
        used.append(plan.blocks - scheduler.pool.free)
    assert not scheduler.preemptions
    assert [each.num_pending_tokens for each in scheduler.running] == [1]
    return max(used)


@pytest.mark.parametrize("device", ["cpu", "h100"])
@pytest.mark.parametrize("shape", ["135m", "8b"])
def test_int4_takes_at_most_4_7_bits_with_everything_counted(octavo, model, shape, device):
    flags = model(shape), "--device", device, "--kv-cache-dtype", "int4", "--max-model-len", 8192
    plan = octavo.plan(*flags)
    # Two groups of copies, each with the first block and the five that 64 tokens may touch.
    assert plan["kv_cache_bits"] == 4.5 * (512 + 2 * 6) / 512 <= 4.7
    assert [each["copies"] for each in plan["kv_cache_groups"]] == [False, True, True]
    bits = {each["kv_cache_dtype"]: each["kv_cache_bits"] for each in plan["formats"]}
    assert (bits["bfloat16"], bits["fp8_e4m3"], bits["int4"]) == (16, 8, plan["kv_cache_bits"])
    assert "4.61 a value in a sequence of 8,192" in octavo("plan", *flags)


def test_any_count_of_layers_or_ranks_stays_within_that(shapes):
    for layers in (2, 3, 5, 6, 7, 9, 31):
        assert planned(shapes["8b"] | {"num_hidden_layers": layers}).kv_bits <= 4.7, layers
    assert planned(shapes["8b"], tensor_parallel_size=2, pipeline_parallel_size=3).kv_bits <= 4.7


def test_the_bits_are_those_that_the_scheduler_takes(shapes):
    plan = planned(shapes["135m"], max_model_len=1000, max_num_batched_tokens=2)
    taken = 8 * prefill(plan) * plan.block_bytes / (1000 * VALUES)
    assert taken == plan.kv_bits


def test_a_profile_of_version_1_keeps_its_bits_for_all_but_the_copied_tokens(octavo, model):
    plan = octavo.plan(model("135m"), "--kv-cache-profile", VERSION_1)
    stated = json.loads(VERSION_1.read_text())["notes"]["bits"]
    [lasting] = (each for each in plan["kv_cache_groups"] if not each["copies"])
    assert 8 * lasting["bytes_per_sequence"] / (8192 * VALUES) == stated
    assert stated < plan["kv_cache_bits"] < stated + 0.16


def test_windows_and_copies_share_blocks_of_the_same_size():
    raw = {"model_type": "gemma3_text", "sliding_window": 1024}
    plan, plain = (planned(raw, kv_cache_dtype=each) for each in ("int4", "bfloat16"))
    assert tuple(each for each in plan.groups if not each.fine) == plain.groups
    assert plan.block_bytes == plain.block_bytes * 4.5 / 16
    assert sorted(~i for each in plan.groups if each.fine for i in each.layers) == list(range(26))


def test_copies_of_two_sizes_fit_those_blocks_too():
    """The layers of Gemma 4 E4B, whose full ones have heads twice as wide."""
    raw = {"model_type": "gemma4_text", "num_hidden_layers": 42, "num_kv_shared_layers": 18}
    raw |= {"layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 7}
    raw |= {"num_key_value_heads": 2, "head_dim": 256, "global_head_dim": 512}
    plan, plain = (planned(raw, kv_cache_dtype=each) for each in ("int4", "bfloat16"))
    assert plan.block_bytes == plain.block_bytes * 4.5 / 16


def test_stages_of_few_layers_get_groups_that_fill_a_copys_room():
    raw = {"model_type": "gemma3_text", "num_hidden_layers": 24, "sliding_window": 4096}
    raw |= {"layer_types": (["sliding_attention"] * 3 + ["full_attention"]) * 6}
    int4, int8 = (
        planned(raw, kv_cache_dtype=each, pipeline_parallel_size=4) for each in ("int4", "int8")
    )
    assert int4.kv_bits < 0.8 * int8.kv_bits


def test_a_small_cache_takes_shorter_steps_so_that_a_sequence_still_fits(shapes):
    def with_room(tokens):
        return planned(shapes["135m"], kv_cache_memory_bytes=int(tokens * VALUES * 4.5 / 8))

    steps = {13000: 2048, 10000: 512, 9000: 256}
    for tokens, step in steps.items():
        plan = with_room(tokens)
        assert plan.max_num_batched_tokens == step
        assert prefill(plan) <= plan.blocks


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        ("int8 --kv-cache-memory-bytes 64M", "--kv-cache-dtype int4"),
        ("int4 --kv-cache-memory-bytes 64M --max-num-batched-tokens 2048", "-tokens 512"),
        ("int4 --kv-cache-memory-bytes 1600K --max-model-len 100", "--kv-cache-dtype int8"),
    ],
)
def test_a_refusal_knows_of_the_copies(octavo, model, flags, fix):
    command = model("135m"), "--max-model-len", 8192, "--kv-cache-dtype", *flags.split()
    assert f"{fix}\n" in octavo.refusal(*command)
