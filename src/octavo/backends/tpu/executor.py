"""Holds a model on the mesh, and gives each batch to the program of its bucket."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from octavo.backends.arrays import padded_rows, selected_rows
from octavo.backends.shards import join_heads
from octavo.backends.tpu import cache, layout, packing, states, weights
from octavo.backends.tpu.layout import Bucket
from octavo.backends.tpu.sampling import SamplingChunk
from octavo.backends.tpu.step import Programs, State
from octavo.backends.tpu.transfers import Transfers
from octavo.console import progress
from octavo.spec.adapters import Factors
from octavo.spec.batch import (
    INSPECTED_TOKENS,
    Batch,
    CacheReport,
    Encoded,
    Inspection,
    SamplerOutput,
)
from octavo.spec.plan import Plan
from octavo.spec.weights import ReadWeight, Weight


class TpuBackend:
    overlaps = True

    def __init__(self, plan: Plan, devices: list[Any]) -> None:
        self.description = f"{len(devices)} x {plan.device.name}"
        self.description += ", interpreted on the CPU" * plan.interpret
        self._devices = devices
        self._planned = self._programs = programs = Programs(plan, devices)
        self._blanks: dict[int, SamplingChunk] = {
            rows: jax.device_put(
                packing.blank_chunk(rows, plan.config.vocab_size), programs.everywhere
            )
            for rows in {bucket.logits_rows for bucket in programs.buckets if programs.samples}
        }
        self.state, self._transfers = State({}, None, None, None), Transfers()

    def compile_all(self) -> None:
        """No step is compiled after this. The largest, the likeliest to fail, goes first."""
        programs, count = self._programs, len(self._programs.buckets)
        others = programs.beside_steps()
        with progress(f"Compiling {count} steps", count + len(others)) as advance:
            for bucket in reversed(programs.buckets):
                programs.step(bucket)
                advance(1)
            for each in others:
                each()
                advance(1)
        programs.complete = True

    def load(self, table: list[Weight], read: ReadWeight) -> None:
        self._parameters = weights.load(self._planned.plan, self._planned.mesh, table, read)

    def load_adapter(self, slot: int, factors: Mapping[str, Factors]) -> None:
        """In place, once the steps in flight have read the slot."""
        programs, stacks = self._programs, self._kept_adapters()
        jax.block_until_ready(stacks)  # there is room for one adapter on its way
        new = weights.adapter(programs.plan, programs.parameters.adapters, factors)
        stacks = programs.insertion()(stacks, new, np.int32(slot))
        self._parameters = self._parameters._replace(adapters=stacks)

    def measure(self) -> None:
        return None

    def allocate(self, plan: Plan) -> None:
        """Scales and statistics are inputs. Another format or size needs other programs."""
        for each in jax.tree.leaves(self.state):
            each.delete()  # the device has no room for both
        for programs in (self._planned, self._programs):
            if _shape(programs.plan) == _shape(plan):
                break
        else:
            specs, format = cache.specs_of(plan), plan.kv_format
            tiles = layout.tiles(specs, format, plan.block_size, plan.dtype, plan.device)
            programs = Programs(replace(plan, tiles=tiles), self._devices)
        self._programs = programs
        self._constants = jax.device_put(cache.constants(plan), programs.constants.scales.sharding)
        self.state = weights.zeros(programs.state)

    def encode(self, batch: Batch) -> Callable[[], Encoded]:
        handle, count, programs = self.submit(batch), len(batch.hidden_rows), self._programs
        hidden: Any = np.empty((0, programs.hidden_width), np.float32)
        if count:
            room = next(each for each in layout.hidden_counts(programs.plan) if each >= count)
            rows = padded_rows(np.array(batch.hidden_rows, np.int32), room)
            hidden = programs.hidden(room)(self._parameters, self.state.for_head, rows)
            hidden.copy_to_host_async()
        return lambda: Encoded(handle(), np.asarray(hidden)[:count].copy())

    def submit(self, batch: Batch) -> Callable[[], list[SamplerOutput]]:
        programs, plan = self._programs, self._programs.plan
        if not plan.interpret and not programs.complete:
            self.compile_all()  # in warm-up, if the cache is not the planned one
        buckets, vocab = programs.buckets, plan.config.vocab_size
        tokens, requests = len(batch.tokens), len(batch.segments)
        bucket = next(b for b in buckets if b.tokens >= tokens and b.requests >= requests)
        if not programs.samples:
            [ended] = self._run(programs.step(bucket), bucket, batch, None)
            return partial(_wait, ended)
        first, *later = packing.split_chunks(
            batch.logits_requests, bucket.logits_rows, buckets[-1].logits_rows, vocab
        )
        carried = {row for row, _ in batch.carried}
        chunk = packing.pack_chunk(first, self._blanks[bucket.logits_rows], vocab, carried)
        [output] = self._run(programs.step(bucket), bucket, batch, chunk)
        sampled: list[SamplerOutput] = []
        for each in later:
            # Reading a chunk frees its logits, so that a step holds one set at a time.
            sampled += _read(first, *output)
            del output
            first = each
            chunk = packing.pack_chunk(each, self._blanks[buckets[-1].logits_rows], vocab, carried)
            drawn, output = programs.head()(
                self._parameters, self.state.for_head, np.int32(len(sampled)), chunk
            )
            self.state = self.state._replace(drawn=drawn)
        for array in output[0]:
            array.copy_to_host_async()  # as soon as the step ends, whatever the host is doing
        return lambda: sampled + _read(first, *output)

    def inspect(self, batch: Batch, heads: bool = False) -> Inspection:
        """Its program is compiled on first use: at start-up, and never for a request."""
        programs, plan = self._programs, self._programs.plan
        selected = selected_rows(batch)
        rows = padded_rows(np.array(selected, np.int32), INSPECTED_TOKENS)
        logits, insides = self._run(programs.inspection(), programs.inspected, batch, rows)
        logits = np.asarray(logits)[: len(selected)]
        if not heads:
            return Inspection(logits, [])
        tokens, seen = len(batch.tokens), []
        by_rank = np.split(np.asarray(insides)[:, :tokens], plan.ranks, axis=2)
        for layer, spec in plan.config.specs.items():
            width, shape = sum(spec.shard(plan.ranks).sections), (tokens, -1, spec.unit)
            seen.append(join_heads(spec, [x[layer, :, :width].reshape(shape) for x in by_rank]))
        return Inspection(logits, seen)

    def read_cache(self, blocks: Sequence[int], slots: Sequence[int]) -> Callable[[], list[bytes]]:
        programs, arrivals = self._programs, []
        for name, items in (("cache", blocks), ("recurrent", slots)):
            if items:
                take = partial(programs.take(name), self.state)
                arrivals += self._transfers.read(programs.shelves[name], items, take)
        return lambda: [copy for each in arrivals for copy in each()]

    def write_cache(self, blocks: Mapping[int, bytes], slots: Mapping[int, bytes]) -> None:
        for name, copies in (("cache", blocks), ("recurrent", slots)):
            if copies:
                self._transfers.write(
                    self._programs.shelves[name], copies, partial(self._put, name)
                )

    def _put(self, name: str, starts: Any, pieces: Any) -> Any:
        self.state, done = self._programs.put(name)(self._kept_state(), starts, pieces)
        return done

    def _run(self, program: Any, bucket: Bucket, batch: Batch, head_inputs: Any) -> list[Any]:
        self._kept_adapters()
        tokens = packing.pack_tokens(self._programs.plan, bucket, batch)
        self.state, *outputs = program(
            self._parameters, self._constants, self._kept_state(), *tokens, head_inputs
        )
        return outputs

    def _kept_state(self) -> State:
        if self.state.stream.is_deleted():  # an interrupt fell between a program and its result
            self.state = weights.zeros(self._programs.state)
        return self.state

    def _kept_adapters(self) -> Any:
        """An interrupt during a load loses them. The next engine then finds empty slots."""
        if any(each.a.is_deleted() for each in self._parameters.adapters.values()):
            stacks = weights.zeros(self._programs.parameters.adapters)
            self._parameters = self._parameters._replace(adapters=stacks)
        return self._parameters.adapters

    def cache_report(self) -> CacheReport:
        report = cache.report(self._programs.plan, self.state.cache)
        size = states.held_bytes(self._programs.plan, self.state.recurrent)
        return report._replace(bytes=report.bytes + size)


def _shape(plan: Plan) -> Any:
    size = plan.block_size, plan.max_model_len, plan.blocks
    return plan.kv_format, plan.groups, plan.states, size


def _wait(ended: jax.Array) -> list[SamplerOutput]:
    ended.block_until_ready()
    return []


def _read(chunk: list[packing.Edited], results: Any, logits: jax.Array) -> list[SamplerOutput]:
    return list(
        packing.unpack([wanted.logprobs for wanted, _ in chunk], jax.device_get(results), logits)
    )
