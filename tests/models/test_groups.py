"""Layers with a window give their blocks back, and every feature still works with them."""

from dataclasses import replace

import numpy as np
import pytest
from accuracy.rig import as_json, octavo, save_ids
from models.matrix import MODELS
from support import answer_scores, greedy, load, random_tokens, score

from octavo import SamplingParams, models
from octavo.planning.planner import make_plan
from octavo.scheduling.scheduler import Scheduler
from octavo.scheduling.step_limiter import StepLimiter
from octavo.spec.cache import CacheGroup
from octavo.spec.devices import CHIPS, Device
from octavo.spec.options import EngineOptions
from octavo.spec.request import Request

LENGTH = 32768
CPU = Device("cpu", "cpu", 2**38)


def gemma(layers, device=CPU, window=1024, **flags):
    raw = {"model_type": "gemma3_text", "num_hidden_layers": layers, "sliding_window": window}
    options = EngineOptions(
        "gemma", **{"max_model_len": LENGTH, "kv_cache_memory_bytes": "16G"} | flags
    )
    return make_plan(options, models.read_config(raw, "gemma"), device)


def resident(plan):
    """How many sequences of the full length the scheduler gets into the cache at once."""
    scheduler = Scheduler(plan := replace(plan, prefix_caching=False), StepLimiter(plan))
    for name in range(100):
        scheduler.add((Request(str(name), [0] * (LENGTH - 1), SamplingParams(), 1, 0),))
    while scheduler.schedule():
        pass
    assert not scheduler.preemptions
    return sum(each.num_pending_tokens for each in scheduler.running)


@pytest.mark.parametrize("layers", [18, 26, 34, 48, 62])
def test_five_windows_to_a_full_layer_hold_four_times_the_sequences(layers):
    plan, kept = gemma(layers), gemma(layers, window=None)
    assert kept.groups == (CacheGroup(None, tuple(range(layers))),)
    assert plan.cache_bytes == pytest.approx(kept.cache_bytes, rel=1e-3)
    assert plan.cache_tokens > 4.5 * kept.cache_tokens
    assert resident(plan) >= 4 * resident(kept) > 0
    assert resident(plan) in (plan.cache_tokens // LENGTH, plan.cache_tokens // LENGTH - 1)
    # Blocks have room for the largest group, which short sequences pay for.
    assert plan.block_bytes * len(plan.groups) < 1.13 * kept.block_bytes


@pytest.mark.parametrize("device", ["cpu", "h100", "tpu-v6e"])
def test_the_plan_counts_by_group_on_every_device(device, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma3_text", "sliding_window": 1024}')
    flags = [
        tmp_path,
        "--device",
        device,
        "--max-model-len",
        LENGTH,
        "--kv-cache-memory-bytes",
        "2G",
    ]
    groups = as_json("plan", *flags)["kv_cache_groups"]
    assert sorted(layer for each in groups for layer in each["layers"]) == list(range(26))
    [full] = [each for each in groups if each["window"] is None]
    assert full["layers"] == [5, 11, 17, 23]
    assert full["bytes_per_sequence"] == 4 * LENGTH * 2 * 4 * 256 * 2
    assert "22 of the layers keep a window of 1,024" in octavo("plan", *flags)[1]


@pytest.mark.parametrize("device", [CPU, CHIPS["h100"].device])
def test_formats_that_differ_by_group_waste_little(device):
    flags = {"kv_cache_dtype": "fp8", "kv_cache_dtype_skip_layers": ["sliding_window"]}
    plan = gemma(48, device, max_num_batched_tokens=2048, **flags)
    true = 2 * 4 * 256 * (8 * LENGTH + 40 * 2 * 1024)
    assert plan.cache_tokens / LENGTH > 0.7 * plan.cache_bytes / true


def test_stages_share_each_group_evenly():
    whole, halves = gemma(48), gemma(48, pipeline_parallel_size=2)
    assert halves.block_bytes * len(halves.groups) == whole.block_bytes * len(whole.groups) / 2


@pytest.fixture(scope="module")
def model(random_model):
    return random_model("gemma3_text", **MODELS["gemma3_text"][1])


@pytest.mark.parametrize(("device", "unquantized"), [("cpu", [5]), ("cpu", []), ("reference", [])])
def test_a_sequence_that_fits_only_because_windows_let_go(random_model, device, unquantized):
    model = random_model("gemma3_text", num_hidden_layers=6, sliding_window=21)
    flags = {"dtype": "float32", "device": device, "max_num_batched_tokens": 16}
    flags |= {"kv_cache_dtype": "k=int8,v=int4", "kv_cache_dtype_skip_layers": unquantized}
    tight = load(model, num_gpu_blocks_override=16, max_model_len=400, **flags)
    plan, prompt = tight._offline.plan, random_tokens(300)
    assert tight._offline.engine.backend.cache_report().bytes == plan.cache_bytes
    assert plan.blocks * plan.block_size < 400 * len(plan.groups)
    got, wanted = (
        llm.generate(prompt, greedy(99, logprobs=0))[0].outputs[0]
        for llm in (tight, load(model, **flags))
    )
    assert (got.token_ids, answer_scores(got)) == (wanted.token_ids, answer_scores(wanted))


@pytest.mark.parametrize("ranks", [[], ["-pp", 2]])
def test_eval_and_calibrate_take_every_group(model, tmp_path, ranks):
    tokens, profile = random_tokens(200), tmp_path / "profile.json"
    flags = [
        model,
        "--text",
        save_ids(tmp_path / "ids.jsonl", tokens),
        "--dtype",
        "float32",
        *ranks,
    ]
    assert octavo("calibrate", *flags, "--bits", 7.5, "-o", profile)[0] == 0
    plain, *_, chosen = as_json("eval", *flags, "--kv-cache-profile", profile)["formats"]
    assert (chosen["kv_cache_dtype"], chosen["bits"] <= 7.5) == (str(profile), True)
    assert len(chosen["error_by_layer"]) == 3
    for row, settings in ((plain, {}), (chosen, {"kv_cache_profile": str(profile)})):
        served = score(load(model, dtype="float32", **settings), tokens)
        assert row["perplexity"] == pytest.approx(np.exp(-served.mean()), rel=1e-5)


def test_a_profile_for_layers_that_share_a_cache_is_evaluated(random_model, tmp_path):
    shared, profile = random_model("gemma4_text", **MODELS["gemma4_text"][1]), tmp_path / "p.json"
    flags = [shared, "--text", save_ids(tmp_path / "ids.jsonl", random_tokens(60))]
    assert octavo("calibrate", *flags, "--bits", 8, "-o", profile)[0] == 0
    *_, chosen = as_json("eval", *flags, "--kv-cache-profile", profile)["formats"]
    assert (chosen["kv_cache_dtype"], len(chosen["error_by_layer"])) == (str(profile), 3)
