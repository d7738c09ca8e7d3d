"""Adapters, drafts and hidden states: their loops, their buckets and their bytes."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from gpu import rig
from graph import varied
from graph.test_encoding import DEVICES, plan_for
from tpu.test_interpreted import _compilations

from octavo.backends.tpu import adapters, layout, weights
from octavo.backends.tpu.matrices import Stacked
from octavo.backends.tpu.step import Programs
from octavo.spec.adapters import Factors, Lora
from octavo.spec.ops import Matmul
from octavo.spec.weights import Part, Weight

TPU = DEVICES["tpu"]


def test_each_row_gets_its_own_adapter_across_tiles_and_groups_of_slots():
    """The last tile overlaps the one before it, and so does the last group."""
    plan, rng = plan_for(varied.adapted_llama(), TPU), np.random.default_rng(0)
    op = Matmul(Weight("w", (Part("q", 9), Part("k", 5)), 12), None, lora=Lora("q", 7, 37))
    held = [Factors(rng.normal(size=(2, n, 12)), rng.normal(size=(14, n))) for n in range(31, 38)]
    held[2] = None
    stack = adapters.Slots(*(np.zeros((2, *x.shape), x.dtype) for x in adapters.shapes(plan, op)))
    for slot, factors in enumerate(held):
        members = (adapters.member(plan, op, each) for each in (held[0], factors))
        stack = adapters.insert(stack, jax.tree.map(lambda *x: np.stack(x), *members), slot)
    slots, (x, y) = rng.integers(-1, 7, 300), (rng.normal(size=(300, n)) for n in (12, 14))
    got = jax.jit(lambda *arrays: adapters.add(plan, op, Stacked(stack, 1), *arrays))(slots, x, y)
    for row, slot in enumerate(slots):
        if slot >= 0 and held[slot]:
            (q, k), b = held[slot]
            y[row] += np.concatenate([b[:9] @ q @ x[row], b[9:] @ k @ x[row]])
    np.testing.assert_allclose(got, y, atol=1e-4)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_plan_counts_the_slots_to_the_byte(ranks):
    config = varied.with_slots(varied.adapted_llama(num_hidden_layers=2), 3, 5)
    plan = plan_for(config, TPU, dtype="bfloat16", tensor_parallel_size=ranks)
    shapes = weights.shapes(plan, Programs(plan, jax.devices()[:ranks]).mesh)
    held = sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(shapes))
    assert shapes.adapters
    assert held == ranks * plan.weights_bytes


@pytest.mark.parametrize(("seqs", "drafts"), [(1, 4), (8, 16), (50, 4), (256, 3)])
def test_a_step_of_drafts_calls_the_head_once_for_each_256_rows(seqs, drafts):
    plan = plan_for(
        varied.adapted_llama(), TPU, drafts, max_num_seqs=256, max_num_batched_tokens=2048
    )
    rows = seqs * (1 + drafts)
    bucket = next(b for b in layout.buckets(plan) if b.tokens >= rows and b.requests >= seqs)
    assert bucket.logits_rows >= min(rows, 256)
    assert not bucket.writes_pages or bucket.decode_rows >= rows


@pytest.mark.exhaustive
def test_rejected_drafts_are_written_over_beside_a_draft_model():
    plan = plan_for(varied.adapted_llama(), TPU, 4)
    target, draft = rig.start(plan, "tpu"), rig.start(small := replace(plan, draft_tokens=1), "tpu")
    varied.check_drafts(plan, target)
    varied.check_drafts(small, draft)
    varied.check_drafts(plan, target)


@pytest.mark.exhaustive
@pytest.mark.parametrize("encoder", [False, True])
def test_nothing_is_compiled_for_a_load_or_for_hidden_states(encoder):
    config = varied.adapted_llama()
    plan = plan_for(varied.as_encoder(config) if encoder else config, TPU, 2)
    backend = rig.start(plan, "tpu")
    backend.compile_all()
    with _compilations() as later:
        results = varied.run(plan, backend)
    assert not later
    varied.assert_like_the_reference(plan, results)
