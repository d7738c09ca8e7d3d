"""Whole back ends with random weights, and batches for them."""

import importlib
import queue
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from octavo import models
from octavo.backends.shards import ShardReader
from octavo.graph.sharding import lower
from octavo.models.registry import Family
from octavo.planning.planner import make_plan
from octavo.spec.batch import Batch, Segment
from octavo.spec.config import Naming
from octavo.spec.devices import Device
from octavo.spec.fields import Fields
from octavo.spec.options import EngineOptions
from octavo.spec.rank import Rank

VOCAB = 75


def traced(trace):
    return models.trace(Family("Test", trace), Fields({}, "test"), "Test", Naming(("",)))


def plan_for(config, isa="auto", threads=2, **flags):
    flags = {"dtype": "float32", "max_num_batched_tokens": 1024, "max_num_seqs": 16} | flags
    options = EngineOptions("test", kv_cache_memory_bytes=2**23, block_size=16, **flags)
    return make_plan(options, config, Device("cpu", "cpu", 2**36, threads, isa))


def read_random(weight, start, stop):
    rng = np.random.default_rng(zlib.crc32(repr(weight.key).encode()))
    if weight.columns is None:
        return rng.normal(not weight.name.endswith("bias"), 0.1, weight.rows)[start:stop]
    return rng.normal(0, 0.12, (weight.rows, weight.columns)).astype("f")[start:stop]


def start(plan, kind="cpu", rank=None):
    rank, width = rank or Rank.whole(plan), plan.tensor_parallel
    backend = importlib.import_module(f"octavo.backends.{kind}.backend").create(plan, rank)
    read = ShardReader(read_random, plan.config, width, rank.tensor) if width > 1 else read_random
    backend.load(lower(plan.config, width, rank.layers).weights, read)
    backend.allocate(plan)
    return backend


def batch_of(texts, **fields):
    """Whole sequences, each in blocks of its own."""
    batch, block = Batch(), 1
    for tokens in texts:
        table = list(range(block, block := block + -(-len(tokens) // 16)))
        batch.tokens += tokens
        batch.segments.append(Segment(0, len(tokens), [table]))
    return replace(batch, **fields)


def random_texts(*lengths):
    rng = np.random.default_rng(0)
    return [rng.integers(VOCAB, size=each).tolist() for each in lengths]


class _Communicator:
    def __init__(self, tensor, shares, barrier, inbox, outbox):
        self._tensor, self._shares, self._barrier = tensor, shares, barrier
        self.send = lambda x: outbox.put(x.copy())
        self.receive = lambda x: np.copyto(x, inbox.get(timeout=60))

    def gather(self, x, out):
        self._shares[self._tensor] = x
        self._barrier.wait()
        out[:] = self._shares
        self._barrier.wait()

    def reduce(self, x):
        self.gather(x, terms := np.empty((2, *x.shape), x.dtype))
        x[:] = terms.sum(0)


class FourRanks:
    """Two stages of two tensor ranks, as threads."""

    def __init__(self, config):
        plan = plan_for(config, threads=1, tensor_parallel_size=2, pipeline_parallel_size=2)
        groups = [([None, None], threading.Barrier(2, timeout=60)) for _ in range(2)]
        boxes = [queue.Queue() for _ in range(6)]
        links = (_Communicator(i % 2, *groups[i // 2], boxes[i], boxes[i + 2]) for i in range(4))
        self._backends = [start(plan, rank=Rank.of(plan, *each)) for each in enumerate(links)]

    def load_adapter(self, slot, factors):
        for each in self._backends:
            each.load_adapter(slot, factors)

    def encode(self, batch):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda each: each.encode(batch), self._backends))[2]
