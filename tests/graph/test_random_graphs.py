"""Whatever a family can trace runs alike on every back end, fused or not."""

import importlib
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu import rig
from graph.graphs import random_config
from tpu.conftest import _own_compilation_cache  # noqa: F401

from octavo.backends.cpu import kernels
from octavo.backends.cpu.backend import CpuBackend
from octavo.backends.shards import ShardReader
from octavo.graph.sharding import lower, weight_table
from octavo.planning.planner import make_plan
from octavo.spec.devices import CHIPS, Device
from octavo.spec.options import EngineOptions
from octavo.spec.rank import Rank
from octavo.spec.weights import Role

STEPS = [(19, 3), (14, 1), (1, 9, 2), (1, 1, 1)]
FLAGS = {"dtype": "float32", "max_num_batched_tokens": 32, "max_num_seqs": 4, "block_size": 16}
FLAGS |= {"num_gpu_blocks_override": 10, "num_state_slots": 12}


def plan_for(seed, device=None, **flags):
    options = EngineOptions("random", **FLAGS | flags)
    return make_plan(options, random_config(seed), device or Device("cpu", "cpu", 2**36, 2, "auto"))


def start(plan, kind, read=rig.read_random):
    backend = importlib.import_module(f"octavo.backends.{kind}.backend").create(
        plan, Rank.whole(plan)
    )
    backend.load(weight_table(plan.config), read)
    backend.allocate(plan)
    return backend


def assert_like_the_reference(plan, inspect):
    reference = start(plan, "reference")
    for batch in rig.conversation(plan, *STEPS):
        batch.logits_requests = batch.logits_requests[::-3]
        got, wanted = inspect(batch), reference.inspect(batch, heads=True)
        np.testing.assert_allclose(got.logits, wanted.logits, atol=1e-4, equal_nan=False)
        for ours, theirs in zip(got.heads, wanted.heads, strict=plan.ranks == 1):
            np.testing.assert_allclose(ours, theirs, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_on_the_cpu(first):
    sets = kernels.supported()
    for seed in range(first, first + 50):
        plan = plan_for(seed, Device("cpu", "cpu", 2**36, 2, sets[seed % len(sets)]))
        backend = start(plan, "cpu")
        assert backend.cache_report() == (plan.kv_format, plan.blocks + 1, plan.cache_bytes)
        assert_like_the_reference(plan, lambda batch, own=backend: own.inspect(batch, heads=True))


def test_a_sequence_of_nans_leaves_nothing_in_the_cpus_buffers():
    def read(weight, start, stop):
        rows = rig.read_random(weight, start, stop)
        if weight.role is Role.TOKENS:
            rows[0] = np.nan
        return rows

    spoilt = 0
    for seed in range(100):
        plan = plan_for(seed, dtype="bfloat16")
        used, fresh = start(plan, "cpu", read), start(plan, "cpu", read)
        [batch] = rig.conversation(plan, (9,))
        batch.tokens = [0] * 9
        spoilt += np.isnan(used.inspect(batch).logits).all()
        batch.tokens = list(range(1, 10))
        np.testing.assert_array_equal(used.inspect(batch).logits, fresh.inspect(batch).logits)
    assert spoilt > 50


class Threads:
    """A communicator for ranks that are threads."""

    def __init__(self, tensor, shares, barrier, inbox, outbox):
        self.tensor, self.shares, self.barrier = tensor, shares, barrier
        self.send = lambda x: outbox.put(x.copy())
        self.receive = lambda x: np.copyto(x, inbox.get(timeout=60))

    def gather(self, x, out):
        self.shares[self.tensor] = x
        self.barrier.wait()
        out[:] = self.shares
        self.barrier.wait()

    def reduce(self, x):
        self.gather(x, both := np.empty((2, *x.shape), x.dtype))
        x[:] = both.sum(0)


@pytest.mark.parametrize("seed", range(60))
def test_on_ranks_of_the_cpu(seed):
    stages = random_config(seed).most_stages
    plan = plan_for(seed, tensor_parallel_size=2, pipeline_parallel_size=stages)
    groups = [([None, None], threading.Barrier(2, timeout=60)) for _ in range(stages)]
    boxes, backends = [queue.Queue() for _ in range(plan.ranks + 2)], []
    for index in range(plan.ranks):
        communicator = Threads(index % 2, *groups[index // 2], boxes[index], boxes[index + 2])
        backends.append(backend := CpuBackend(plan, rank := Rank.of(plan, index, communicator)))
        read = ShardReader(rig.read_random, plan.config, 2, rank.tensor)
        backend.load(lower(plan.config, 2, rank.layers).weights, read)
        backend.allocate(plan)
    with ThreadPoolExecutor(plan.ranks) as pool:
        assert_like_the_reference(
            plan, lambda batch: list(pool.map(lambda each: each.inspect(batch), backends))[-1]
        )


def seeds(quick, count):
    slow = pytest.mark.exhaustive
    cases = [pytest.param(each, marks=() if each in quick else slow) for each in range(count)]
    return pytest.mark.parametrize("seed", cases)


@seeds((1, 5, 7), 30)
def test_on_a_gpu(seed):
    backend = rig.start(plan := rig.plan_for(random_config(seed), **FLAGS))
    assert backend.cache_report() == (plan.kv_format, plan.blocks + 1, plan.cache_bytes)
    assert_like_the_reference(plan, lambda batch: backend.inspect(batch, heads=True))


@seeds((19,), 20)
def test_on_a_tpu(seed):
    flags = {"interpret": True, "tensor_parallel_size": 1 + seed % 2}
    backend = start(plan := plan_for(seed, CHIPS["tpu-v6e"].device, **flags), "tpu")
    assert backend.cache_report() == (plan.kv_format, plan.blocks + 1, plan.cache_bytes)
    assert_like_the_reference(plan, lambda batch: backend.inspect(batch, heads=True))
