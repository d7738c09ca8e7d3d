"""The memory budget: what a setup takes, and the largest cache that stays within its limits."""

import importlib
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import cast

from octavo.backends.sizes import Layout
from octavo.graph.sharding import lower
from octavo.planning import adapters, drafts, formats, overheads, shards, tiers, weights
from octavo.planning.blocks import shape_blocks
from octavo.planning.limits import Usage, limits_for
from octavo.spec.cache import StateGroup, held_tokens
from octavo.spec.config import ModelConfig
from octavo.spec.devices import GIB, MIB, Device
from octavo.spec.formats import Encoding, KVFormat
from octavo.spec.options import EngineOptions
from octavo.spec.rank import stage_layers

_HOST_CACHE = 4 * GIB
_INTERPRETED_CACHE = 64 * MIB  # the chip's own would not fit the machine that plays it
_USUAL_LEAST_SLOTS = 4
_SLOTS_A_SEQUENCE = 4  # its own, two snapshots, and one that an earlier request has left
_TOKENS_A_SNAPSHOT = 256
_SHORTEST_STEP = 128  # that the default shrinks to for the sake of a small cache
_CROWD = 16  # a chunk's copies are worth a shorter step if they take over one block in so many
_MOST_BLOCKS = 2**31 - 2  # block tables hold int32


def last_true(test: Callable[[int], bool], low: int, high: int) -> int:
    """Where a test that holds up to some number stops holding; `low - 1` if it never does."""
    return low - 1 + bisect_left(range(low, high + 1), True, key=lambda each: not test(each))


class Budget:
    def __init__(
        self,
        options: EngineOptions,
        config: ModelConfig,
        device: Device,
        dtype: Encoding,
        format: KVFormat,
        measured: int | None = None,
    ) -> None:
        """`measured` is what a step took beside weights and cache, in place of the estimates."""
        self.device = device
        self.options, self.config, self.dtype, self.format = options, config, dtype, format
        self.speculation = drafts.choose(options, config, device)
        self.draft_tokens = (self.speculation and self.speculation.num_speculative_tokens) or 0
        self._encoder = config.encoder
        module = importlib.import_module(f"octavo.backends.{device.backend}.layout")
        self._layout = layout = cast(Layout, module)
        shards.check_sizes(options, config)
        width = options.tensor_parallel_size
        stages = stage_layers(config, options.pipeline_parallel_size)
        self._graphs = [layout.program(config, width, layers) for layers in stages]
        self.adapters_bytes = [layout.adapters_bytes(graph, dtype) for graph in self._graphs]
        self._weights = [
            layout.weights_bytes(lower(config, width, layers).weights, dtype) + room
            for layers, room in zip(stages, self.adapters_bytes, strict=True)
        ]
        self._working: dict[tuple[int, int], list[int]] = {}
        self._runtime = overheads.runtime_bytes(options, config, device)
        self._measured = measured
        if measured is not None:
            self._runtime = min(self._runtime, measured)
        ranks = options.ranks
        self._sharers = ranks if device.is_host else 1
        if device.is_host:
            self._runtime += adapters.host_bytes(options, config) // ranks
        self._longest = longest = min(options.fixed_length or config.max_length, config.max_length)
        self._recurrent = tuple(config.graph.states)
        self._state_dtype = formats.state_dtype(options)
        self._slot_bytes = [
            sum(layout.state_bytes(spec, self._state_dtype) for spec in graph.states.values())
            for graph in self._graphs
        ]
        # A large GPU of the generations with FP8 ends a longer step in about the same time.
        large = device.backend == "gpu" and device.memory_bytes > 70 * GIB
        self._long_steps = large and device.fp8 in device.native
        self._usual_step = 2048
        _, seqs = self.step_size(longest)
        shape = shape_blocks(options, config, device, layout, dtype, format, longest, seqs)
        self.block_size, self.tiles, self.groups, self._regions = shape
        self.stage_block_bytes = [sum(each.elements()) for each in self._regions]
        self.block_bytes = max(self.stage_block_bytes)
        if device.is_host and (size := tiers.disk_bytes(options)):
            largest = ranks * max(self.block_bytes, *self._slot_bytes)
            self._runtime += tiers.disk_overhead(size, self.block_bytes, largest) // ranks
        self.draft = config.draft and self._draft_budget(config.draft)
        self.limits = limits_for(options, device, self.asked_blocks() is not None)
        if self._long_steps and self.blocks(longest) < self.blocks_for(longest):
            self._long_steps = False  # the cache needs their memory more
        while self._copies_crowd(longest):
            self._usual_step //= 2

    def step_size(self, length: int) -> tuple[int, int]:
        """The most tokens and the most sequences in a step."""
        options, device = self.options, self.device
        usual, seqs = self._usual_step, 128 if device.is_host else 256
        usual, seqs = (8192, 1024) if self._long_steps else (usual, seqs)
        whole = 0 if options.enable_chunked_prefill and not self._encoder else length
        tokens = options.max_num_batched_tokens or max(whole, usual)
        return tokens, min(options.max_num_seqs or seqs, tokens)

    def blocks_for(self, length: int) -> int:
        """The most that one sequence holds."""
        chunk, _ = self.step_size(length)
        return sum(group.blocks(length, chunk, self.block_size) for group in self.groups)

    def bits(self, length: int) -> float:
        """For each value that a sequence of this length needs, what it takes while it decodes."""
        stored = self._decoding(length) * sum(self.stage_block_bytes)
        specs = (spec for graph in self._graphs for spec in graph.specs.values())
        values = sum(min(s.window or length, length) * s.kv_heads * sum(s.sizes) for s in specs)
        return 8 * stored / values

    def longest(self, blocks: int) -> int:
        """The tokens of the longest sequence that so many blocks hold."""
        most = blocks * self.block_size
        return last_true(lambda length: self.blocks_for(length) <= blocks, 1, most)

    def cache_bytes(self, blocks: int) -> int:
        """On the rank with the largest cache, and with the null block."""
        return (blocks + 1) * self.block_bytes + self.slots(blocks) * max(self._slot_bytes)

    def slots(self, blocks: int) -> int:
        """The recurrent states that go with so many blocks. They take as many bytes as the blocks
        beyond one longest sequence's, a third of the blocks' at least, and no more than is of use.
        """
        if not self._recurrent:
            return 0
        share = max(blocks - self.blocks_for(self._longest), blocks // 3) * self.block_bytes
        _, seqs = self.step_size(self._longest)
        useful = max(_SLOTS_A_SEQUENCE * seqs, blocks * self.block_size // _TOKENS_A_SNAPSHOT)
        usual = max(min(share // max(self._slot_bytes), useful), _USUAL_LEAST_SLOTS)
        return self.options.num_state_slots or usual

    def states(self, blocks: int, stage: int) -> StateGroup | None:
        size = self._slot_bytes[stage]
        group = StateGroup(self._recurrent, self._state_dtype, self.slots(blocks), size)
        return group if self._recurrent else None

    def _decoding(self, length: int) -> int:
        """The blocks of a sequence that takes a token at a time."""
        return sum(group.blocks(length, 1, self.block_size) for group in self.groups)

    def _copies_crowd(self, length: int) -> bool:
        """Whether a sequence lacks room because all of a chunk has 8-bit copies during its step."""
        chunk, _ = self.step_size(length)
        copies = sum(group.fine for group in self.groups) * chunk // self.block_size
        if not copies or self.options.max_num_batched_tokens or self._usual_step <= _SHORTEST_STEP:
            return False
        blocks = self.blocks(length)
        return chunk == self._usual_step and blocks < min(self.blocks_for(length), _CROWD * copies)

    def _within(self, size: int) -> int:
        """The most blocks of a cache of so many bytes."""
        most = min(size // self.block_bytes, _MOST_BLOCKS)
        return max(last_true(lambda blocks: self.cache_bytes(blocks) <= size, 0, most), 0)

    def asked_blocks(self) -> int | None:
        """The size of the cache, if the options fix it."""
        if self._encoder:
            return None
        size = self.options.kv_cache_memory_bytes
        by_bytes = None if size is None else self._within(size)
        override = self.options.num_gpu_blocks_override  # whose blocks have room for all layers
        return override * len(self.groups) if override else by_bytes

    def blocks(self, length: int) -> int:
        """The size of the cache, or 0 if none fits."""
        if (asked := self.asked_blocks()) is not None:
            return asked if asked <= self.most_blocks(length) else 0
        most = self.most_blocks(length)
        if self._encoder:  # what the steps in flight hold
            tokens, seqs = self.step_size(length)
            steps = max(self.options.pipeline_parallel_size, 1 if self.device.is_host else 2)
            return min(most, steps * (tokens // self.block_size + seqs))
        if self.options.interpret:
            usual = _INTERPRETED_CACHE
        elif self.device.is_host and self.options.gpu_memory_utilization is None:
            usual = _HOST_CACHE // self._sharers
        else:
            return most
        return min(most, max(self._within(usual), self.blocks_for(length)))

    def most_blocks(self, length: int) -> int:
        def fits(blocks: int) -> bool:
            usages = self.usages(blocks, length)
            return all(limit.excess(each) <= 0 for limit in self.limits for each in usages)

        ceiling = min(self.device.memory_bytes // self.block_bytes, _MOST_BLOCKS)
        return last_true(fits, 1, ceiling)

    def usages(self, blocks: int, length: int) -> list[Usage]:
        """An item for each stage."""
        tokens, _ = step = self.step_size(length)
        held = held_tokens(self.groups, blocks, length, tokens, self.block_size)
        extra = self.device.is_host * overheads.bookkeeping_bytes(blocks, held)
        usages, draft = [], 0
        if self.draft:
            own = self.draft.usages(*self.draft.drafting(held, length))[0]
            draft = sum(own) - own.runtime * self.draft_shares_runtime
        stages = self._weights, self._regions, self._slot_bytes, self._step_bytes(step)
        for kept, regions, slot, working in zip(*stages, strict=True):
            sizes = [((blocks + 1) * size, count) for size, count in regions.items()]
            sizes.append((self.slots(blocks) * slot, 1))
            cache = sum(size * count for size, count in sizes)
            resident = sum(self._layout.resident_bytes(size) * count for size, count in sizes)
            working += extra + resident - cache
            usages.append(Usage(kept, cache, working, self._runtime, draft))
        return usages

    @property
    def draft_shares_runtime(self) -> bool:
        return self.options.ranks == 1

    def drafting(self, tokens: int, length: int) -> tuple[int, int]:
        """A draft model's blocks and length, for a target whose cache holds so many tokens."""
        own = min(length, self._longest)
        sequences = min(tokens / length, self.step_size(own)[1])
        return self.blocks_for(own) + int(self._decoding(own) * max(sequences - 1, 0)), own

    def _draft_budget(self, config: ModelConfig) -> "Budget":
        device = self.device
        options = drafts.draft_options(self.options, config, device, self.step_size(self._longest))
        config = replace(config, quantization=weights.quantization(options, config))
        dtype = weights.weights_dtype(options.dtype, config, device)
        cache = formats.cache_format(options, config, dtype, device)
        return Budget(options, config, device, dtype, cache.format)

    def request_bytes(self, usage: Usage) -> int:
        left = -self.limits[0].excess(usage) * self._sharers
        return overheads.request_bytes(self.options, self.device, left)

    def _step_bytes(self, step: tuple[int, int]) -> list[int]:
        if self._measured is not None:
            return [self._measured - self._runtime] * len(self._graphs)
        if step not in self._working:
            device, size = self.device, self._layout.working_bytes
            scores = device.is_host * overheads.scores_bytes(self.options, step[0])
            tokens, seqs = step
            rows = seqs if device.is_host else min(seqs * (1 + self.draft_tokens), tokens)
            self._working[step] = [
                size(g, tokens, rows, self.dtype, device) + scores for g in self._graphs
            ]
        return self._working[step]
