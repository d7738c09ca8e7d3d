"""Chooses each layer's formats for K and V: the most accurate within an average of bits.

Errors in different layers add up in the KL, and each grows with the square of the error that it
makes in its layer's attention. So one run for each layer, in int4, finds how much the model minds
that error, and the reference codecs tell how much of it each format would make on each side.
That is done for prose and for recall, which count alike: each as a share of its KL in int4.
"""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from octavo.accuracy.scoring import Baseline, Subject
from octavo.accuracy.texts import SHORTEST_RECALL
from octavo.checkpoint.identity import weights_digest
from octavo.console import log, progress
from octavo.planning.profiles import shape_of
from octavo.spec.errors import OctavoError
from octavo.spec.formats import Encoding, KVFormat, LayerFormat
from octavo.spec.profile import Profile

# int4 is first. Plain FP8 is left out: int8 is far more accurate at nearly its size.
_CHOICES = (Encoding.INT4, Encoding.INT8, Encoding.SCALED_E4M3, Encoding.BFLOAT16, Encoding.FLOAT16)
_RUINED = 100.0  # nats that stand for logits that are not finite
# In nats. A 16-bit side of another type than the weights' is slower, so it has to gain this much.
_FOREIGN_HALF = 2e-5
_TINY = 1e-30  # in place of a divisor of 0


class Calibration(NamedTuple):
    profile: Profile
    # Each array has an item for prose, and one for recall unless the text is too short.
    kl: np.ndarray  # of the profile, on the text that it was made from
    sensitivity: dict[int, np.ndarray]  # by layer, the KL that int4 makes in K and in V


def calibrate(subject: Subject, bits: float) -> Calibration:
    options, config, _ = subject.inputs
    choices = list(dict.fromkeys([*_CHOICES, subject.dtype]))
    sides = [(spec.kv_heads, size) for spec in config.specs.values() for size in spec.sizes]
    unit = math.gcd(*(heads for heads, _ in sides))  # which keeps the search's table small
    sizes = [[heads // unit * each.vector_bytes(size) for each in choices] for heads, size in sides]
    values = sum(heads // unit * size for heads, size in sides)
    tolls = [_FOREIGN_HALF * (e.bits == subject.dtype.bits and e != subject.dtype) for e in choices]
    budget, smallest = math.floor(bits * values / 8 + 1e-9), sum(map(min, sizes))
    if budget < smallest:
        least = math.ceil(800 * smallest / values) / 100
        raise OctavoError(
            f"--bits {bits:g} is less than the smallest format takes for {options.model}, with its "
            f"scales. Pass {least:g} or more."
        )

    if not subject.recalls:
        log.warning(
            "The text is too short to show what int4 costs, which is in far tokens. Give it %d "
            "tokens or more, in windows at least as long.",
            SHORTEST_RECALL,
        )

    def only(layer: int, k: Encoding, v: Encoding) -> KVFormat:
        plain = subject.unquantized.layers
        return KVFormat((*plain[:layer], LayerFormat(k, v), *plain[layer + 1 :]))

    with (
        tempfile.TemporaryFile() as file,
        subject.loaded(options.quantization) as scorer,
        progress("Calibrating", (len(config.specs) + 2) * subject.work) as advance,
    ):

        def measure(format: KVFormat) -> np.ndarray:
            scorer.use(format)
            parts = baseline.compare(scorer.rows(advance)).split(len(subject.positions))
            return np.array([np.nan_to_num(x.kl, nan=_RUINED).mean() for x in parts if len(x.kl)])

        scorer.use(subject.unquantized)
        tasks = [scorer.watch(), *([scorer.watch(recall=True)] if subject.recalls else [])]
        baseline, plan = Baseline(file, scorer.rows(advance)), scorer.plan

        def estimate(layer: int) -> np.ndarray:
            """KLs as [task, side, choice]."""
            formats = [only(layer, each, Encoding.FLOAT32) for each in choices]
            formats += [only(layer, Encoding.FLOAT32, each) for each in choices]
            trials = [replace(plan, kv_format=each) for each in formats]
            errors = [[task[layer].damage(each).error for each in trials] for task in tasks]
            squares = np.square(errors).reshape(len(tasks), 2, -1)
            measured = measure(only(layer, Encoding.INT4, Encoding.INT4))
            gain = measured / np.maximum(squares[..., 0].sum(axis=1), _TINY)
            return np.asarray(gain[:, None, None] * squares)

        kls = np.array([estimate(layer) for layer in config.specs])
        in_int4 = np.maximum(kls[..., 0].sum(axis=(0, 2)), _TINY)
        weights = in_int4[0] / in_int4 / len(tasks)  # which leave the sum in nats of prose
        costs = np.einsum("ltsc,t->lsc", kls, weights).reshape(len(sides), -1) + tolls
        chosen = [choices[each] for each in cheapest(costs.tolist(), sizes, budget)]
        by_layer = dict(zip(config.specs, map(LayerFormat, chosen[::2], chosen[1::2]), strict=True))
        plain = enumerate(subject.unquantized.layers)
        format = KVFormat(tuple(by_layer.get(index, each) for index, each in plain))
        kl = measure(format)
    digest = weights_digest(options, config, subject.source)
    profile = Profile(options.model, shape_of(config), digest, format)
    return Calibration(profile, kl, dict(zip(config.specs, kls[..., 0], strict=True)))


def cheapest(
    costs: Sequence[Sequence[float]], sizes: Sequence[Sequence[int]], budget: int
) -> list[int]:
    """A choice for each row of `costs`, with the least total of those whose sizes fit `budget`."""
    extras = [[size - min(row) for size in row] for row in sizes]
    room = min(budget - sum(map(min, sizes)), sum(map(max, extras)))
    best, taken = np.zeros(room + 1), []  # best[n] is the least cost so far within n of the room
    for row, extra in zip(costs, extras, strict=True):
        totals = np.full((len(row), room + 1), np.inf)
        for choice, (cost, size) in enumerate(zip(row, extra, strict=True)):
            totals[choice, size:] = best[: max(room + 1 - size, 0)] + cost
        best = totals.min(axis=0)
        taken.append(totals.argmin(axis=0).astype(np.int8))
    chosen = []
    for choices, extra in zip(reversed(taken), reversed(extras), strict=True):
        chosen.append(int(choices[room]))
        room -= extra[chosen[-1]]
    return chosen[::-1]
