"""Comparisons with the reference back end, for the tests and for `benchmarks/gpu.py`.

Like the rig, they need no pytest.
"""

import math
import random

import ml_dtypes
import numpy as np
import torch
from gpu import rig

from octavo.backends.gpu import experts, weights
from octavo.backends.gpu.sampling import Sampler
from octavo.backends.reference import ops, sampling
from octavo.backends.reference.weights import dequantize
from octavo.spec.batch import Batch, LogitsRequest, Penalties, SamplingMetadata
from octavo.spec.formats import Encoding
from octavo.spec.ops import Route
from octavo.spec.weights import Part, Weight

# Each weight is rounded once, and the errors add up like a random walk.
_ROUNDING = {"float32": 2**-21, "float16": 2**-11, "bfloat16": 2**-8}


def check_model(plan, tolerance, steps=((7, 1), (1, 3))):
    ours, reference = rig.start(plan), rig.start(plan, "reference")
    for batch in rig.conversation(plan, *steps):
        got, wanted = ours.inspect(batch, heads=True), reference.inspect(batch, heads=True)
        np.testing.assert_allclose(got.logits, wanted.logits, atol=tolerance, equal_nan=False)
        for heads, theirs in zip(got.heads, wanted.heads, strict=True):
            np.testing.assert_allclose(heads, theirs, atol=tolerance, equal_nan=False)


def check_steps(plan, backend, steps):
    """By `submit`, and so through any graphs."""
    reference = rig.start(plan, "reference")
    for batch in rig.conversation(plan, *steps):
        batch.logits_requests = batch.logits_requests[::-2]
        got, wanted = backend.submit(batch)(), reference.submit(batch)()
        np.testing.assert_allclose([p[:2] for p in got], [p[:2] for p in wanted], atol=1e-4)


def check_matrix(format, dtype, chip, columns, tokens, rounds=False):
    """`rounds` is whether the activations should be quantized too."""
    plan = rig.plan_for(rig.config(), chip, dtype=dtype)
    runtime, weight = rig.runtime_for(plan), Weight("w", (Part("w", 70),), columns, format=format)
    plain = dequantize(rig.read_random(weight, 0, 70), format)
    x = np.random.default_rng(0).normal(size=(tokens, columns)).astype(np.float32)
    with runtime.active():
        matrix = weights.load(runtime, plan, weight, rig.read_random)
        x, ids = runtime.upload([x, np.array([75, 4, 5, 74, 30], np.int32)])
        x = x.to(weights.TORCH_TYPES[plan.dtype])
        product, found = matrix.times(x), matrix.look_up(ids, ids, first=5)
    x = _rounded(rig.numbers(x), format.codes) if rounds else rig.numbers(x)
    bound = 4 * _ROUNDING[dtype] * np.sqrt(x**2 @ plain.T**2)
    np.testing.assert_array_less(np.abs(rig.numbers(product) - x @ plain.T), bound)
    wanted = plain[[0, 0, 0, 69, 25]] * np.array([0, 0, 1, 1, 1])[:, None]
    np.testing.assert_array_equal(rig.numbers(found), wanted)


def check_experts(format, dtype, tokens, count=5, top=2, rounds=False):
    """One grouped matmul. The experts that no token chose hold NaN, and the last row is padding."""
    plan, generator = rig.plan_for(rig.config(), dtype=dtype), np.random.default_rng(0)
    runtime, columns = rig.runtime_for(plan), 192 if format is None else 2 * max(format.group, 96)
    stack = Weight("w", (Part("{}", 70),), columns, format=format, experts=count)
    logits = generator.normal(size=(tokens + 1, count)).astype(np.float32)
    logits[:, 1] = [-99] * tokens + [99]
    slots = np.array([[7]] * tokens + [[0]])
    x = generator.normal(size=(tokens + 1, columns)).astype(np.float32)
    with runtime.active():
        matrix = weights.load(runtime, plan, stack, rig.read_random)
        (matrix.codes if format is None else matrix.scales)[1].view(torch.uint8).fill_(0xFF)
        x, there, slots = runtime.upload([x, logits, slots])
        x = x.to(weights.TORCH_TYPES[plan.dtype])
        routes = experts.route(runtime, Route(top), there, None, None, slots)
        product = experts.multiply(runtime, matrix, None, x, routes, torch.float32)
        got = rig.numbers(experts.combine(runtime, product, routes))
    x = _rounded(rig.numbers(x), format.codes) if rounds else rig.numbers(x)
    plain = [rig.read_random(each, 0, 70) for each in stack.members]
    plain = np.array([dequantize(each, format) if format else each for each in plain])
    chosen, shares = np.split(ops.route(Route(top), logits[:-1]), 2, axis=1)
    terms = shares[..., None, None] * plain[chosen.astype(int)] * x[:-1, None, None]
    bound = 4 * _ROUNDING[dtype] * np.sqrt((terms**2).sum((1, 3)))
    np.testing.assert_array_less(np.abs(got[:-1] - terms.sum((1, 3))), bound)
    assert not got[-1].any()


def _rounded(x, codes):
    scales = np.abs(x).max(1, keepdims=True) / np.float32(127 if codes is Encoding.INT8 else 448)
    x = x * (1 / scales)
    rounded = np.rint(x) if codes is Encoding.INT8 else x.astype(ml_dtypes.float8_e4m3fn)
    return scales * rounded.astype(np.float32)


class LoneSampler:
    """The sampler alone."""

    def __init__(self, vocab, rows=64):
        self.runtime = rig.runtime_for(rig.plan_for(rig.config()))
        self.drawn = self.runtime.empty(64, dtype=torch.int32)
        self.sampler = Sampler(self.runtime, self.drawn, rows, vocab)

    def run(self, logits, logits_requests, carried=()):
        batch = Batch(logits_requests=logits_requests, carried=list(carried))
        with self.runtime.active():
            chunks = self.sampler.sample(batch, lambda span: self.runtime.upload([logits[span]])[0])
        got = [each for chunk in chunks for each in chunk()]
        assert self.drawn[: len(got)].tolist() == [each.token for each in got]
        return got


def check_outputs(outputs, logits, logits_requests):
    for got, row, request in zip(outputs, logits, logits_requests, strict=True):
        wanted = sampling.sample(row, request)
        assert (got.token, got.rank) == (wanted.token, wanted.rank), request
        assert [token for token, _ in got.top] == [token for token, _ in wanted.top]
        scores = ([each.logprob, *dict(each.top).values()] for each in (got, wanted))
        np.testing.assert_allclose(*scores, rtol=0, atol=1e-5)


def check_sampling(vocab, rows):
    logits = np.random.default_rng(vocab).normal(0, 3, (rows, vocab)).astype(np.float32)
    generator = random.Random(vocab)
    requests = [_random_request(generator, vocab) for _ in range(rows)]
    check_outputs(LoneSampler(vocab).run(logits, requests), logits, requests)


def check_running_ahead(seed, steps, vocab=12):
    """Penalized sequences come and go, more of them than there are slots. Some take their last
    token from the device, and the reference is given them all."""
    generator, sampler = random.Random(seed), LoneSampler(vocab, rows=3)
    tokens = {owner: generator.choices(range(vocab), k=3) for owner in range(1, 6)}

    def request(row, owner, known):
        penalties = Penalties(1.3, 0.4, 0.3, known, 3, owner)
        return LogitsRequest(row, SamplingMetadata(penalties=penalties), 0)

    last = []
    for step in range(steps):
        logits = np.random.default_rng([seed, step]).normal(size=(5, vocab)).astype(np.float32)
        owners = generator.sample(list(tokens)[: generator.choice([3, 3, 5])], 3)
        owners += [each for each in tokens if each not in owners and generator.random() < 0.1]
        ahead = [each for each in owners if each in last and generator.random() < 0.8]
        carried = [(owners.index(each), last.index(each)) for each in ahead]
        given = [
            request(r, o, tokens[o][: -1 if o in ahead else None]) for r, o in enumerate(owners)
        ]
        got = sampler.run(logits, given, carried)
        whole = [request(row, each, tokens[each]) for row, each in enumerate(owners)]
        check_outputs(got, logits[: len(owners)], whole)
        for owner, output in zip(last := owners, got, strict=True):
            tokens[owner].append(output.token)


def _random_request(generator, vocab):
    tokens = generator.choices(range(0, vocab, vocab // 9), k=20)
    options = {
        "allowed": generator.randbytes(-(-vocab // 8)),
        "bias": [(tokens[0], 4.0), (tokens[1], 9.0), (tokens[1], -math.inf), (tokens[2], 7.0)],
        "penalties": Penalties(*generator.choice([(1.5, 0, 0), (0.5, -2, -1)]), tokens, 12),
        "min_p": 0.02,
        "top_k": generator.choice([1, 5, vocab - 1]),
        "top_p": generator.choice([1e-9, 0.5, 0.95]),
    }
    chosen = {name: value for name, value in options.items() if generator.random() < 0.4}
    temperature = generator.choice([0, 1e-5, 0.7, 1, 3])
    draw = SamplingMetadata(temperature=temperature, uniform=generator.random(), **chosen)
    target = draw if generator.random() < 0.9 else tokens[3]
    return LogitsRequest(0, target, generator.choice([None, 0, 3, 20, vocab]))
