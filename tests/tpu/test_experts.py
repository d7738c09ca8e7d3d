"""The router and the grouped matmul, interpreted, against the reference back end."""

import functools

import jax
import numpy as np
import pytest
from gpu.rig import read_random
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.pallas import tpu as pltpu
from tpu.rig import case, heads, plan_for

from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.reference import ops as reference
from octavo.backends.reference.weights import dequantize
from octavo.backends.tpu import experts, matmul, matrices, weights
from octavo.spec import ops
from octavo.spec.formats import Encoding
from octavo.spec.weights import Part, Weight, WeightFormat

EXPERTS, TOP = 7, 3
UNCHOSEN = [0, 3, 6]
CLAMPED = ops.Activate(ops.Activation.QUICK_GELU, True, 1.5)
FORMATS = {
    "plain": None,
    "gptq": WeightFormat(Encoding.INT4, 32, Encoding.FLOAT16, zero_points=True, reordered=True),
    "int8": WeightFormat(Encoding.INT8, 32, Encoding.BFLOAT16, zero_points=True),
    "fp8 by row": WeightFormat(Encoding.E4M3, 1056, Encoding.FLOAT32),
    "fp8 by block": WeightFormat(Encoding.E4M3, 128, Encoding.FLOAT32),
    "mxfp4": WeightFormat(Encoding.E2M1, 32, Encoding.BFLOAT16),
    "nvfp4": WeightFormat(Encoding.E2M1, 16, Encoding.E4M3),
}


@pytest.mark.parametrize(
    "op",
    [
        ops.Route(3),
        ops.Route(4, sigmoid=True, scale=2.5, groups=4, top_groups=2),
        case(ops.Route(12, normalize=False), quick=False),
        case(ops.Route(2, groups=12, top_groups=5), quick=False),
    ],
)
def test_the_router_chooses_as_the_reference_does_also_in_ties(op):
    random = np.random.default_rng(0)
    logits = random.normal(size=(40, 12)).astype(np.float32)
    logits[:10], logits[0], logits[-1] = logits[:10].round(), 0, np.nan
    bias = np.tile(random.normal(0, 0.1, 6), 2).astype(np.float32)
    scales = random.uniform(0.5, 2, 12).astype(np.float32)
    found = jax.jit(functools.partial(experts.route, op))(logits, bias, scales)
    np.testing.assert_allclose(found[:-1], reference.route(op, logits[:-1], bias, scales), 1e-5)
    chosen, shares = np.split(np.asarray(found[-1]), 2)
    assert len({*chosen} & {*range(12)}) == op.top
    assert np.isnan(shares).all()


_schedule = jax.jit(lambda sizes: matmul.schedule(np.zeros((600, 1), np.float32), sizes)[1:])


@given(st.lists(st.sampled_from([0, 0, 1, 100]) | st.integers(0, 100), min_size=6, max_size=6))
def test_an_expert_visits_the_tiles_of_its_tokens_and_no_others(sizes):
    count, visits = jax.device_get(_schedule(np.array(sizes)))
    owners = np.repeat(np.arange(6), sizes)
    wanted = sorted({(row // 128, expert) for row, expert in enumerate(owners)})
    found = list(zip(visits.tile, visits.expert, strict=True))
    assert found[:count] == wanted
    assert not wanted or {*found} == {*wanted}  # so that no prefetch strays either


def _mix(name, dtype, tokens, padding, width, size):
    """Our outputs and the reference's. Two rows are NaN, as is each expert that no real row chose,
    and the layer before."""
    plan, format = plan_for("tpu-v6e", heads(1, 1, 64), dtype=dtype, interpret=True), FORMATS[name]

    def stack(name, rows, columns=None):
        parts = (Part("{}." + name, rows),)
        return Weight(name, parts, columns, format=columns and format, experts=EXPERTS)

    up, down = stack("up", 2 * size, width), stack("down", width, size)
    table = up, stack("up.bias", 2 * size), down, stack("down.bias", width)
    op = ops.Experts(*table[:2], CLAMPED, *table[2:], TOP)
    read = {w: [read_random(each, 0, w.rows) for each in w.members] for w in table}

    def poisoned(weight):
        own = [weights.member(plan, weight, each) for each in read[weight]]
        nan = jax.tree.map(lambda x: np.full(x.shape, -1, np.int32).view(x.dtype), own[0])
        own = [nan] * EXPERTS + [nan if i in UNCHOSEN else each for i, each in enumerate(own)]
        return matrices.Stacked(jax.tree.map(lambda *each: np.stack(each), *own), EXPERTS)

    def plain(weight, expert):
        if weight.format:
            return dequantize(read[weight][expert], weight.format)
        kept = NUMPY_TYPES[plan.dtype] if weight.columns else np.float32
        return read[weight][expert].astype(kept).astype(np.float32)

    random = np.random.default_rng(0)
    x = random.normal(size=(tokens + padding, width)).astype(np.float32)
    x[1] = x[-1] = np.nan
    chosen = np.array([random.permutation([1, 2, 4, 5])[:TOP] for _ in x])
    chosen[tokens:] = UNCHOSEN
    shares = random.uniform(0.1, 0.5, chosen.shape)
    wanted = np.zeros_like(x)
    for expert in (1, 2, 4, 5):
        (rows, places), (a, b, c, d) = (
            np.nonzero(chosen == expert),
            (plain(w, expert) for w in table),
        )
        y = reference.activate(CLAMPED, x[rows] @ a.T + b) @ c.T + d
        wanted[rows] += y * shares[rows, places, None]

    @jax.jit
    def run(stacks, x, routes):
        return experts.mix(plan, op, lambda w: stacks[w.name], x, routes, tokens, True)

    routes = np.concatenate([chosen, shares], axis=1, dtype=np.float32)
    return np.asarray(run({w.name: poisoned(w) for w in table}, x, routes)), wanted


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *[case(name, "float32", quick=name == "gptq") for name in FORMATS],
        *[case(name, "bfloat16", quick=False) for name in ("plain", "mxfp4", "nvfp4")],
        case("plain", "float16", quick=False),
    ],
)
def test_unchosen_experts_padding_and_a_row_of_nans_harm_nothing(name, dtype):
    """There are several tiles of tokens, of rows and of columns, and the last of each is short."""
    found, wanted = _mix(name, dtype, 90, 6, 1056, 48)
    assert np.isnan(wanted).any(axis=1).sum() == 1
    # In bfloat16 the operands of both matmuls are rounded to 8 bits.
    tolerance = 2**-6 if dtype == "bfloat16" else 1e-5
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * np.nanmax(np.abs(wanted)))


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:invalid value")
def test_the_kernel_fetches_only_chosen_experts_and_none_for_padding(monkeypatch):
    """In the interpreter that models a chip's memory, and refuses to go back to a tile it left."""
    fetched, call = set(), matmul._call

    def watched(plan, x, matrix, by, *others):
        jax.debug.callback(lambda each: fetched.update(each.tolist()), by.visits.expert)
        return call(plan, x, matrix, by, *others)

    monkeypatch.setattr(matmul, "_call", watched)
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams()):
        found, wanted = _mix("nvfp4", "float32", 50, 14, 64, 32)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5 * np.nanmax(np.abs(wanted)))
    assert fetched == {1, 2, 4, 5}
