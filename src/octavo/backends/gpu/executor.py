"""Holds a rank's share of a model, and queues each batch's work on its device."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from triton.errors import TritonError

from octavo.backends import sizes
from octavo.backends.arrays import row_adapters, selected_rows
from octavo.backends.gpu import cache, dummy_runs, layout, weights
from octavo.backends.gpu.graphs import Graphs
from octavo.backends.gpu.ops import Model
from octavo.backends.gpu.packing import Packer
from octavo.backends.gpu.runtime import Capture, CaptureError, Runtime
from octavo.backends.gpu.sampling import Sampler
from octavo.backends.gpu.states import LayerStates
from octavo.backends.gpu.transfers import Transfers
from octavo.backends.shards import share_factors
from octavo.console import log, progress
from octavo.spec.adapters import Factors
from octavo.spec.batch import Batch, CacheReport, Encoded, Inspection, SamplerOutput
from octavo.spec.devices import MIB
from octavo.spec.errors import OctavoError, first_line
from octavo.spec.plan import Plan
from octavo.spec.rank import Rank
from octavo.spec.weights import ReadWeight, Tensor, Weight

# For steps that cut the allocator's blocks up worse, later kernels, and `Transfers`.
_SPARE = 256 * MIB


class GpuBackend:
    def __init__(self, plan: Plan, rank: Rank, runtime: Runtime) -> None:
        self.description = runtime.description
        self.overlaps = plan.pipeline_parallel == 1  # else tokens are drawn on another device
        self.graphs: Graphs | None = None
        self.cache_memory: Tensor = None
        self._transfers: Any = None
        self._graphs_failed = self._overlap_checked = False
        self._rank, self._runtime = rank, runtime
        self._speaks = rank.last and not rank.tensor
        with runtime.active():
            self.model = Model(runtime, plan, rank)
            self._sampler = None
            if self.model.graph.head:
                rows = layout.head_rows(plan.max_num_batched_tokens, layout.decode_rows(plan))
                vocab = plan.config.vocab_size
                self._sampler = Sampler(runtime, self.model.drawn, rows, vocab, plan.max_num_seqs)

    def __del__(self) -> None:
        """torch would keep the memory, and the next plan would find the GPU full."""
        if not sys.is_finalizing():
            runtime = self._runtime
            vars(self).clear()
            runtime.release()

    def load(self, table: list[Weight], read: ReadWeight | None) -> None:
        with self._runtime.active():
            for each in table:
                self.model.weights[each.key] = weights.load(
                    self._runtime, self.model.plan, each, read
                )

    def load_adapter(self, slot: int, factors: Mapping[str, Factors]) -> None:
        """The copies join the queue of steps, so those in flight keep what the slot held."""
        plan, sites = self.model.plan, self.model.sites
        own = {name: each for name, each in factors.items() if name in sites}
        shares = share_factors(plan.config, plan.tensor_parallel, self._rank.tensor, own)
        with self._runtime.active():
            for name, site in sites.items():
                site.load(slot, shares.get(name))

    def measure(self) -> int | None:
        """Also compiles every kernel, so that no request has to wait for one."""
        plan, runtime = self.model.plan, self._runtime
        if plan.interpret:
            return None
        with runtime.active():
            small = plan.shrunk(min(plan.blocks, 16 * len(plan.groups)))
            try:
                self.make_cache(small)
                self.dummy_run("Compiling kernels")
                self._take_fast_paths()
                self.dummy_run("Measuring a step")  # a capture frees what the allocator has kept
            except torch.OutOfMemoryError:
                raise OctavoError(
                    f"{self.description} ran out of memory in a step of "
                    f"{plan.max_num_batched_tokens:,} tokens. Pass a lower "
                    "--max-num-batched-tokens or --max-num-seqs, or end other programs that use it."
                ) from None
            except TritonError as error:
                raise OctavoError(
                    f"Triton cannot make a kernel for {self.description} ({first_line(error)}). "
                    "Try a newer Triton, or another --kv-cache-dtype or --dtype."
                ) from error
            taken = runtime.taken_bytes() or 0
        held = sum(
            each.nbytes for each in (*self.model.weights.values(), *self.model.sites.values())
        )
        return max(taken - min(held, plan.weights_bytes) - self.cache_report().bytes, 0) + _SPARE

    def allocate(self, plan: Plan) -> None:
        with self._runtime.active():
            try:
                self.make_cache(plan)
                if not plan.interpret:
                    self._take_fast_paths()
            except torch.OutOfMemoryError:
                raise OctavoError(
                    f"{self.description} has no room for the cache: another program may have taken "
                    "memory meanwhile. Pass a lower --gpu-memory-utilization."
                ) from None

    def make_cache(self, plan: Plan) -> None:
        model, runtime, rank = self.model, self._runtime, self._rank
        self.graphs, self.cache_memory, model.caches, model.plan = None, None, {}, plan
        self._transfers = None
        model.states.clear()
        runtime.release()
        self.cache_memory, model.caches = cache.allocate(runtime, plan, model.graph, rank.tensor)
        for layer, spec in model.graph.states.items():
            model.states[layer] = LayerStates(runtime, plan, spec)
        regions = cache.regions(plan, model.graph, self.cache_memory, model.caches)
        self._transfers = Transfers(runtime, self.cache_memory, regions, self._state_arrays())
        self._packer = Packer(plan, model.graph.specs, runtime.processors)

    def dummy_run(self, label: str) -> None:
        """Launches every kernel, and nothing that other stages would have to take part in."""
        plan = self.model.plan
        batches = list(dummy_runs.every_kind(plan))
        with progress(label, len(batches), show=self._speaks) as done:
            for batch in batches:
                shape = len(batch.tokens), self.model.graph.nodes[0].width
                incoming = None if self._rank.first else self._runtime.empty(*shape).zero_()
                self._finish(self._plain(batch, incoming), batch)
                done(1)

    def submit(self, batch: Batch) -> Callable[[], list[SamplerOutput]]:
        handle = self.encode(batch)
        return lambda: handle().sampled

    def encode(self, batch: Batch) -> Callable[[], Encoded]:
        with self._runtime.active():
            incoming = self._receive(batch)
            if self.graphs and (bucket := self.graphs.bucket(batch)):
                result = self.graphs.replay(batch, bucket, incoming)
            else:
                result = self._plain(batch, incoming)
            return self._finish(self._send(batch, result), batch)

    def inspect(self, batch: Batch, heads: bool = False) -> Inspection:
        seen: list[Tensor] = []
        with self._runtime.active():
            result = self._plain(batch, self._receive(batch), seen if heads else None)
            selected = self._send(batch, result)
            logits = self._runtime.empty(0, self.model.plan.config.vocab_size)
            if self._rank.last and (rows := selected_rows(batch)):
                slots = row_adapters(batch)[rows]
                logits = self.model.logits(selected, slots) if self._sampler else selected.float()
            first, *others = map(np.array, self._runtime.download([logits, *seen])())
        return Inspection(first, others)

    def read_cache(self, blocks: Sequence[int], slots: Sequence[int]) -> Callable[[], list[bytes]]:
        with self._runtime.active():
            handle: Callable[[], list[bytes]] = self._transfers.read(blocks, slots)
        return handle

    def write_cache(self, blocks: Mapping[int, bytes], slots: Mapping[int, bytes]) -> None:
        with self._runtime.active():
            self._transfers.write(blocks, slots)

    def cache_report(self) -> CacheReport:
        model = self.model
        plan, caches = model.plan, {layer: model.caches[layer] for layer in model.graph.specs}
        found = {layer: each.format for layer, each in caches.items()}
        blocks = min((len(c.own.arrays[0]) for c in caches.values()), default=plan.blocks + 1)
        format = sizes.allocated_format(plan, self._rank.layers, found)
        states = sum(each.nbytes for each in self._state_arrays())
        return CacheReport(format, blocks, len(self.cache_memory) + states)

    def _state_arrays(self) -> list[Tensor]:
        return [each for layer in self.model.states.values() for each in layer.arrays]

    def _plain(
        self, batch: Batch, incoming: Tensor | None, seen: list[Tensor] | None = None
    ) -> Tensor:
        step = self._packer.pack(batch).upload(self._runtime)
        return self.model.forward(step, incoming, seen)

    def _receive(self, batch: Batch) -> Tensor | None:
        if self._rank.first or self._rank.communicator is None:
            return None
        incoming = self._runtime.empty(len(batch.tokens), self.model.graph.nodes[0].width)
        self._rank.communicator.receive(incoming)
        return incoming

    def _send(self, batch: Batch, result: Tensor) -> Tensor:
        if not self._rank.last and self._rank.communicator is not None:
            self._rank.communicator.send(result[: len(batch.tokens)])
        return result

    def _finish(self, selected: Tensor, batch: Batch) -> Callable[[], Encoded]:
        slots = row_adapters(batch)[selected_rows(batch)] if batch.adapters else None

        def logits(span: slice) -> Tensor:
            # A copy is aligned, as kernels expect.
            rows = selected[span].clone() if span.start else selected[span]
            return self.model.logits(rows, None if slots is None else slots[span])

        chunks = self._sampler.sample(batch, logits) if self._sampler else []
        first, count = len(batch.logits_requests), len(batch.hidden_rows) * self._rank.last
        hidden = [selected[first : first + count].float()] if count else []
        # With nothing to give, a handle still waits for its step.
        ended: Callable[[], list[np.ndarray]] = list
        if hidden or not chunks:
            ended = self._runtime.download(hidden)
        none = np.empty((0, selected.shape[1]), np.float32)

        def handle() -> Encoded:
            arrays = ended()  # in pinned memory, which a caller should not keep
            sampled = [each for chunk in chunks for each in chunk()]
            return Encoded(sampled, arrays[0].copy() if arrays else none)

        return handle

    def _take_fast_paths(self) -> None:
        """Each is kept only if it gives what the plain path gives."""
        plan = self.model.plan
        capture = None if plan.eager or self._graphs_failed else self._runtime.capturer()
        if capture is not None and (problem := self._record(capture)):
            self._graphs_failed = True
            log.warning(
                "CUDA graphs are off, so decoding is slower: %s. Pass --enforce-eager to "
                "start without trying them.",
                problem,
            )
        # Once, or the cache in which statistics are measured would compile kernels for it.
        carries = self.overlaps and self._sampler and not self._overlap_checked
        self._overlap_checked = True
        if carries and not self._all(dummy_runs.overlap_agrees(plan, self.submit)):
            self.overlaps = False
            log.warning(
                "Steps will not overlap, so decoding is slower: two that did gave other results "
                "than one after the other."
            )

    def _record(self, capture: Capture) -> str | None:
        """What went wrong, if anything. Ranks vote after each graph: one that stopped alone would
        bring its vote to the others' next all-reduce."""
        graphs = Graphs(self.model, self._packer, capture)
        with progress("Recording graphs", len(graphs.buckets), show=self._speaks) as done:
            for bucket in reversed(graphs.buckets):  # the smaller then fit the larger's memory
                problem = None
                try:
                    graphs.record(bucket)
                except CaptureError as error:
                    problem = str(error)
                if not self._all(problem is None):
                    return problem or "another rank could not record them"
                done(1)
        if not self._all(dummy_runs.graphs_agree(self.model.plan, graphs)):
            return "a replay differs from the plain step"
        self.graphs = graphs
        return None

    def _all(self, holds: bool) -> bool:
        """Whether it holds on every rank of the tensor group, which must take the same path."""
        if self.model.tensor_group is None:
            return holds
        failures = self._runtime.empty(1, 1).fill_(not holds)
        self.model.tensor_group.reduce(failures)
        return not failures.item()
