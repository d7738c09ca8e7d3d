"""Drafts, adapters and hidden states need no step outside a graph, and no kernel beyond those that
the start compiles."""

import json
import random
from dataclasses import replace

import pytest
import torch
import triton
from gpu import rig
from gpu.test_compiled import Unlaunched, check, compile_kernels, run
from gpu.test_fast_paths import Played
from graph import varied
from graph.graphs import varied_config
from graph.varied import adapted_llama

from octavo.backends.gpu import absent, graphs, layout
from octavo.backends.gpu.adapters import Site
from octavo.backends.gpu.packing import Packer
from octavo.backends.gpu.present import Present
from octavo.spec.batch import Batch, Segment

exhaustive = pytest.mark.exhaustive


def recorded(plan, monkeypatch):
    """A back end that fails on a step that it does not replay."""
    plan = replace(plan, interpret=False)
    backend = rig.start(plan, runtime=Present(plan, 0) if rig.PRESENT else Played(plan))
    assert (bool(backend.graphs), backend.overlaps) == (True, True)
    monkeypatch.setattr(backend, "_plain", None)
    return backend


@exhaustive
@pytest.mark.parametrize("seed", range(7))
def test_random_graphs_replay_with_adapters_that_come_after_the_recording(seed, monkeypatch):
    flags = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "num_state_slots": varied.STATE_SLOTS}
    plan = rig.plan_for(config := varied_config(seed), max_model_len=32, **flags)
    plan = replace(plan, encodes=True, draft_tokens=4 * bool(config.graph.head))
    varied.assert_like_the_reference(plan, varied.run(plan, recorded(plan, monkeypatch)))


def test_drafts_replay_and_the_rejected_ones_are_written_over(monkeypatch):
    plan = rig.plan_for(adapted_llama(), max_num_seqs=2, max_num_batched_tokens=6)
    plan = replace(plan, draft_tokens=2, encodes=True)
    varied.check_drafts(plan, recorded(plan, monkeypatch))


@exhaustive
@pytest.mark.parametrize(("heads", "window"), [(1, None), (6, None), (6, 150), (20, None)])
def test_the_drafts_of_a_long_context_are_split_along_it(heads, window):
    settings = {"num_attention_heads": heads, "num_key_value_heads": 1, "sliding_window": window}
    plan = rig.plan_for(rig.config("mistral", **settings))
    plan, steps = replace(plan, draft_tokens=4, encodes=True), [(270, 3), (5, 4), (3, 1)]
    varied.assert_like_the_reference(plan, varied.run(plan, rig.start(plan), steps), steps)


@pytest.mark.parametrize("drafts", [1, 4, 16])
def test_any_step_of_drafts_has_a_bucket_whose_arrays_hold_it(drafts):
    flags = {"max_num_seqs": 300, "max_num_batched_tokens": 2048}
    plan = rig.plan_for(replace(adapted_llama(num_attention_heads=6), adapter_slots=40), **flags)
    plan, rng = replace(plan, draft_tokens=drafts, encodes=True), random.Random(0)
    packer, table, shapes = Packer(plan, plan.config.specs, 132), list(range(300)), {}
    for _ in range(150):
        count = min(rng.choice([1, 2, 3, 9, 70, 300]), 2048 // (1 + drafts))
        lengths = rng.choices(range(rng.choice([1, 1 + drafts]), 2 + drafts), k=count)
        segments = [Segment(rng.randrange(4000), each, [table]) for each in lengths]
        batch = Batch([0] * sum(lengths), segments, adapters=rng.choices(range(-1, 40), k=count))
        batch.hidden_rows = list(range(sum(lengths)))
        bucket = next(each for each in graphs.buckets(plan) if each.rows >= sum(lengths))
        step = packer.pack(batch, bucket)
        own = [each.shape for each in step.arrays[:-1]]
        assert shapes.setdefault(bucket, own) == own
        [work] = step.work.values()
        assert not work.prefills.any()
        assert (work.decodes[:, 2] > 0).sum() == sum(lengths)


def test_the_plan_counts_the_slots_to_the_byte():
    plan = rig.plan_for(adapted_llama(), dtype="bfloat16")
    model = rig.start(plan).model
    held = sum(each.nbytes for each in model.sites.values())
    assert held == layout.adapters_bytes(model.graph, plan.dtype) > 0
    assert held + sum(each.nbytes for each in model.weights.values()) == plan.weights_bytes


@pytest.mark.parametrize("seed", [None, 2])
def test_no_step_needs_a_kernel_that_the_start_did_not_compile(seed, monkeypatch):
    asked = []
    monkeypatch.setattr(
        triton.JITFunction, "_do_compile", lambda kernel, key, *_: asked.append((kernel.fn, key))
    )
    monkeypatch.setattr("octavo.backends.gpu.dummy_runs.overlap_agrees", lambda *_: True)
    flags = {"dtype": "bfloat16", "quantization": "int4", "enforce_eager": True}
    config = adapted_llama() if seed is None else varied_config(seed)
    plan = rig.plan_for(config, absent=True, **flags)
    plan = replace(plan, encodes=True, draft_tokens=3 * (seed is None))
    absent.dummy_run(plan, absent.Absent(plan.device))
    at_the_start, backend = set(asked), rig.start(plan, runtime=Unlaunched(plan.device))
    asked.clear()
    for batch in varied.batches(plan, [(1,), (3, 4), (17, 1, 5), (40, 2, 1), (60, 70, 80, 90)]):
        backend.encode(batch)
    assert {"shrink", "expand"} <= {kernel.__name__ for kernel, _ in asked}
    assert set(asked) <= at_the_start


@pytest.mark.parametrize(
    ("chip", "dtype"),
    [
        ("h100", "bfloat16"),
        *(pytest.param(chip, "float16", marks=exhaustive) for chip in rig.GPUS),
        *(pytest.param(chip, "float32", marks=exhaustive) for chip in ("h100", "mi300x")),
    ],
)
def test_the_adapters_kernels_compile(chip, dtype):
    """The interpreter takes code that the compiler does not."""
    plan = rig.plan_for(adapted_llama(), chip, absent=True, dtype=dtype)
    runtime, (table, qkv, *_) = absent.Absent(plan.device), plan.config.graph.sites.values()
    with runtime.active():
        ids, tiles = (runtime.empty(*shape, dtype=torch.int32) for shape in [(4,), (1, 17)])
        x, y = (
            runtime.empty(4, qkv.weight.columns, dtype=getattr(torch, dtype)),
            runtime.empty(4, 1),
        )
        Site(runtime, plan.dtype, table).add_rows(y, ids, ids, 0, tiles)
        Site(runtime, plan.dtype, qkv).add_product(y, x, tiles)
    assert [each.name for each in runtime.kernels] == ["pick", "expand", "shrink", "expand"]


@exhaustive
@pytest.mark.parametrize("chip", rig.GPUS)
def test_adapters_drafts_and_encoders_compile(chip):
    for each in compile_kernels(chip, ["auto:64:auto::drafts", "auto:64:auto::encoder"]):
        check(each["kernels"], "sample" if "drafts" in each["case"] else "expand")
        assert {"shrink", "pick", "expand"} <= {k["name"].split()[0] for k in each["kernels"]}
        print(chip, {k["name"]: k["spilled_bytes"] for k in each["kernels"] if k["spilled_bytes"]})


@exhaustive
def test_a_plan_compiles_its_draft_model_too(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(rig.config()))
    model = str(tmp_path)
    flags = ["--spec-model", model, "--max-num-batched-tokens", "16", "--compile", "--json"]
    found = json.loads(run("-m", "octavo", "plan", model, "--device", "h100", *flags))["compiled"]
    check(found)
    assert any(each["name"].startswith("draft's attention") for each in found)
