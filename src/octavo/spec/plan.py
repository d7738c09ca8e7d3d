"""The decisions that are made once, before any weight is read."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from octavo.spec.cache import LEAST_SLOTS, CacheGroup, StateGroup, held_tokens
from octavo.spec.config import ModelConfig
from octavo.spec.devices import Device as Device
from octavo.spec.formats import Encoding, KeyStatistics, KVFormat, LayerScales
from octavo.spec.speculation import Speculation


class Tiles(NamedTuple):
    """What an accelerator's attention kernel holds on the chip at a time."""

    queries: int  # tokens
    pages: int
    heads: int  # KV heads
    limit_bytes: int  # of on-chip memory that it may take


class Compiled(NamedTuple):
    """A compiler's memory figures for one program, on one device."""

    name: str
    on_chip_bytes: int
    on_chip_limit_bytes: int
    device_bytes: int
    temporary_bytes: int
    aliased_bytes: int  # of inputs that are changed in place


class CompiledKernel(NamedTuple):
    """A compiler's figures for one kernel of a GPU."""

    name: str
    on_chip_bytes: int  # of shared memory
    on_chip_limit_bytes: int
    registers: int  # of a thread
    spilled_bytes: int  # that a thread keeps in memory for want of registers
    notes: tuple[str, ...] = ()  # the compiler's, on what will make it slow


@dataclass(frozen=True)
class Plan:
    """With several ranks, the byte counts are those of the fullest."""

    config: ModelConfig
    device: Device
    dtype: Encoding
    kv_format: KVFormat
    groups: tuple[CacheGroup, ...]
    block_size: int
    blocks: int  # that sequences may use; the null block is allocated besides
    block_bytes: int  # for the largest group, with scales and padding
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    prefix_caching: bool
    chunked_prefill: bool
    by_priority: bool
    weights_bytes: int
    working_bytes: int
    warnings: tuple[str, ...] = ()
    runtime_bytes: int = 0  # the interpreter and its libraries, or a device's driver
    adapters_bytes: int = 0  # of the weights', the room for adapters
    request_bytes: int = 0  # of the host's memory, for the requests that a server holds
    kv_bits: float = 0.0  # a value, in a sequence of the longest length, with everything counted
    kv_reason: str = ""  # why the cache has its format
    kv_scales: tuple[LayerScales, ...] = ()  # the checkpoint's, once it is open: 1 unless static
    # By layer, once they are measured. Latent attention has none.
    key_statistics: dict[int, KeyStatistics] = field(default_factory=dict, hash=False, repr=False)
    offload_bytes: int = 0  # of host memory, for evicted blocks
    disk_bytes: int = 0  # the bound on --kv-cache-dir, if there is one
    eager: bool = False  # no CUDA graphs
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    tiles: Tiles | None = None
    interpret: bool = False  # the device's kernels run on the CPU
    states: StateGroup | None = None
    draft_tokens: int = 0  # the most that a sequence may have in a step, beside its next token
    encodes: bool = False  # steps may come through `encode`
    speculation: Speculation | None = None
    draft: "Plan | None" = None  # of the model that drafts, in the engine's process

    def scales(self, layer: int, tensor: int | None = None) -> LayerScales:
        """For all of a layer's KV heads, or for those of one rank in a tensor group."""
        count = self.config.specs[layer].kv_heads
        whole = self.kv_scales[layer] if self.kv_scales else LayerScales(*[(1.0,) * count] * 2)
        if tensor is None:
            return whole
        return LayerScales(*(side[self._share(layer, tensor, count)] for side in whole))

    def statistics(self, layer: int, tensor: int | None = None) -> KeyStatistics | None:
        """As `scales`. None where keys are stored as they are."""
        whole = self.key_statistics.get(layer) if self.centres(layer) else None
        if whole is None or tensor is None:
            return whole
        return KeyStatistics(*(each[self._share(layer, tensor, len(each))] for each in whole))

    def centres(self, layer: int) -> bool:
        """Whether a layer has a use for statistics."""
        return self.kv_format.layers[layer].k.rotated and not self.config.specs[layer].rope_size

    def _share(self, layer: int, tensor: int, length: int) -> slice:
        """A rank's, of so many items that go by KV head."""
        count, ranks = self.config.specs[layer].kv_heads, self.tensor_parallel
        first, size = tensor * count // ranks, length // count
        return slice(first * size, (first + max(count // ranks, 1)) * size)

    def sole_block_tables(self, length: int) -> list[list[int]]:
        """For a sequence that has the cache to itself. A window goes round a ring."""
        tables, first = [], 1
        for group in self.groups:
            ring = group.blocks(length, self.max_num_batched_tokens, self.block_size)
            entries, kept = range(-(-length // self.block_size)), group.pinned(self.block_size)
            places = (at if at < ring else kept + (at - kept) % (ring - kept) for at in entries)
            tables.append([first + place for place in places])
            first += ring
        return tables

    def shrunk(self, blocks: int) -> "Plan":
        """With a cache for one sequence at a time."""
        states = self.states and self.states._replace(slots=LEAST_SLOTS)
        return replace(self, blocks=blocks, states=states)

    @property
    def most_running(self) -> int:
        return min(self.max_num_seqs, self.states.sequences) if self.states else self.max_num_seqs

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def peak_bytes(self) -> int:
        own = self.weights_bytes + self.cache_bytes + self.working_bytes + self.runtime_bytes
        return own + (self.draft.peak_bytes if self.draft else 0)

    @property
    def cache_tokens(self) -> int:
        """In sequences of the longest length, if some layers keep only a window."""
        step = self.max_num_batched_tokens
        return held_tokens(self.groups, self.blocks, self.max_model_len, step, self.block_size)

    @property
    def cache_bytes(self) -> int:
        states = self.states.slots * self.states.slot_bytes if self.states else 0
        return (self.blocks + 1) * self.block_bytes + states


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:,.2f} GiB"
