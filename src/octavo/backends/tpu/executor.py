"""Holds a model on the mesh, and gives each batch to the program of its bucket."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from octavo.backends.tpu import packing, weights
from octavo.backends.tpu.sampling import Turn
from octavo.backends.tpu.step import Programs, State
from octavo.console import progress
from octavo.spec.batch import Batch, CacheReport, Picked
from octavo.spec.formats import KVFormat
from octavo.spec.model import ReadWeight, Weight
from octavo.spec.plan import Plan


class TpuBackend:
    def __init__(self, plan: Plan, devices: list[Any]) -> None:
        self.description = f"{len(devices)} x {plan.device.name}"
        self.description += ", interpreted on the CPU" * plan.interpret
        self._plan = plan
        self._programs = programs = Programs(plan, devices)
        self._step = functools.cache(programs.compile_step)
        self._head = functools.cache(programs.compile_head)
        self._blanks: dict[int, Turn] = {
            rows: jax.device_put(
                packing.blank_turn(rows, plan.config.vocab_size), programs.everywhere
            )
            for rows in {bucket.picks for bucket in programs.buckets}
        }
        self.state: State = weights.zeros(programs.state)

    def compile_all(self) -> None:
        """Nothing is compiled after this. The largest step, the likeliest to fail, goes first."""
        buckets = self._programs.buckets
        with progress(f"Compiling {len(buckets)} steps", len(buckets) + 1) as advance:
            for bucket in reversed(buckets):
                self._step(bucket)
                advance(1)
            self._head()
            advance(1)

    def load(self, table: list[Weight], read: ReadWeight) -> None:
        self._parameters = weights.load(self._plan, self._programs.mesh, table, read)

    def submit(self, batch: Batch) -> Callable[[], list[Picked]]:
        plan, buckets, vocab = self._plan, self._programs.buckets, self._plan.config.vocab_size
        if self.state.stream.is_deleted():  # an interrupt fell between a step and its result
            self.state = weights.zeros(self._programs.state)
        tokens, requests = len(batch.tokens), len(batch.segments)
        bucket = next(b for b in buckets if b.tokens >= tokens and b.requests >= requests)
        first, *later = packing.split_turns(batch.picks, bucket.picks, buckets[-1].picks, vocab)
        self.state, output = self._step(bucket)(
            self._parameters,
            self.state,
            *packing.pack_tokens(plan, bucket, batch),
            packing.pack_turn(first, self._blanks[bucket.picks], vocab),
        )
        picked: list[Picked] = []
        for turn in later:
            # Reading a turn frees its logits, so that one set is on the device at a time.
            picked += _read(first, *output)
            del output
            first, packed = turn, packing.pack_turn(turn, self._blanks[buckets[-1].picks], vocab)
            output = self._head()(self._parameters.outer, self.state.stream, packed)
        return lambda: picked + _read(first, *output)

    def cache_report(self) -> CacheReport:
        cache, layers = self.state.cache, self._plan.config.layers
        size = sum(each.addressable_shards[0].data.nbytes for each in jax.tree.leaves(cache))
        return CacheReport(
            KVFormat.uniform(cache.encoding, layers), len(cache.codes) // layers, size
        )


def _read(turn: list[packing.Edited], results: Any, logits: jax.Array) -> list[Picked]:
    return list(
        packing.unpack([pick.logprobs for pick, _ in turn], jax.device_get(results), logits)
    )
