"""The recurrent layers' kernels, against the reference back end."""

import numpy as np
import pytest

from octavo.backends.cpu import layout
from octavo.backends.reference import recurrence
from octavo.spec.batch import Batch, Segment, StateSlots
from octavo.spec.cache import StateGroup
from octavo.spec.formats import Encoding
from octavo.spec.layers import RecurrenceSpec, StateSpec

TOKENS, TAPS, SLOTS = 40, 4, 4
SPECS = [RecurrenceSpec(4, 2, 128, 128), RecurrenceSpec(3, 1, 7, 33), RecurrenceSpec(1, 1, 1, 1)]


class Layer:
    """A convolution and a recurrence, whose slots begin as NaN."""

    def __init__(self, rig, spec, delta, dtype="float32", threads=2):
        rng, width, self.rig = np.random.default_rng(0), sum(spec.sections), rig(threads=threads)
        r, native = self.rig, self.rig.native
        self.x = rng.normal(size=(TOKENS, width)).astype("f")
        self.gates = 3 * rng.normal(size=(TOKENS, spec.heads << delta)).astype("f")
        self.taps = rng.normal(0, 0.5, (width, TAPS)).astype("f")
        self.vectors = [*rng.uniform(-3, 1, (3, spec.heads)).astype("f")][: 3 - delta]
        self.spec, self.state = spec, StateSpec(TAPS - 1, width, spec)
        sizes = layout.state_parts(self.state, Encoding(dtype))
        history, matrices = (native.States(np.full(SLOTS * n, 255, "u1"), n, n) for n in sizes)
        (x, self._x), (mixed, _), (gates, self._gates) = map(r.rows, (self.x, self.x, self.gates))
        out, self._out = r.rows(self.x[:, : spec.sections[2]])
        weight = np.concatenate([r.vector(each) for each in self.taps.T])
        r.program.convolve(x, weight, TAPS, None, False, history, mixed)
        vectors = [*map(r.vector, self.vectors), None][:3]
        encoding = native.Encoding[dtype.upper()]
        r.program.recur(mixed, gates, spec, *vectors, encoding, matrices, out)

    def run(self, start, stop, slots):
        count = stop - start
        self._x[:count], self._gates[:count] = self.x[start:stop], self.gates[start:stop]
        self.rig.program.run([0] * count, [Segment(start, count, [])], [], states=[slots])
        return self._out[:count].copy()


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("spec", SPECS)
def test_it_matches_the_reference(rig, spec, delta):
    layer, batch = Layer(rig, spec, delta), Batch([0] * TOKENS, [Segment(0, TOKENS, [])])
    state = recurrence.State.empty(layer.state, StateGroup((), Encoding.FLOAT32, 1, 0))
    mixed = recurrence.convolve(layer.x, layer.taps, state.history, batch)
    vectors = [*layer.vectors, None][:3]
    wanted = recurrence.recur(spec, mixed, layer.gates, state.matrices, batch, *vectors)
    found = layer.run(0, TOKENS, StateSlots())
    np.testing.assert_allclose(found, wanted, atol=2e-5 * np.abs(wanted).max())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("spec", SPECS[:2])
def test_no_cut_slot_or_snapshot_changes_a_bit(rig, spec, delta, dtype):
    whole = Layer(rig, spec, delta, dtype, threads=1).run(0, TOKENS, StateSlots())
    layer = Layer(rig, spec, delta, dtype, threads=3)
    steps = [
        (0, 1, StateSlots(3, 0)),
        (1, 2, StateSlots(0, 0, [(0, 1)])),
        (1, 30, StateSlots(1, 0, [(1, 2), (16, 3)])),
        (2, 4, StateSlots(2, 2)),
        (17, 40, StateSlots(3, 1)),
        (30, 31, StateSlots(0, 0)),
        (4, 5, StateSlots(2, 3)),
    ]
    for start, stop, slots in steps:
        assert layer.run(start, stop, slots).tolist() == whole[start:stop].tolist()


@pytest.mark.parametrize(
    "slots",
    [(SLOTS, 0, []), (0, -1, []), (0, 0, [(1, SLOTS)]), (0, 0, [(3, 1)]), (0, 0, [(-1, 1)])],
)
def test_bad_slots_are_refused(rig, slots):
    with pytest.raises(ValueError, match="slots are out of range"):
        Layer(rig, SPECS[2], True).run(0, 2, slots)
