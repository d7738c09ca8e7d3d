"""What a back end's `layout` module tells the planner, and the sums that several have in common."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Protocol

from octavo.graph.liveness import peak
from octavo.spec import ops
from octavo.spec.cache import CacheGroup
from octavo.spec.config import ModelConfig
from octavo.spec.devices import MIB, Device
from octavo.spec.errors import OctavoError
from octavo.spec.formats import Encoding, KVFormat, LayerFormat, layer_of
from octavo.spec.graph import Graph, Node
from octavo.spec.layers import LayerSpec, StateSpec
from octavo.spec.plan import Plan, Tiles
from octavo.spec.weights import Weight

Specs = Mapping[int, LayerSpec]
Piece = tuple[Hashable, int]  # a kind of memory, and its bytes

STAGING_BYTES = 512 * MIB  # of a TPU, for the tiers' copies on their way to the host or from it


class Layout(Protocol):
    """Sizes on one rank. Specs and graphs are that rank's."""

    def program(self, config: ModelConfig, ranks: int, layers: range) -> Graph:
        """The graph that the back end runs, after its passes."""

    def block_size(self, wanted: int | None, length: int, seqs: int) -> int:
        """For steps of `seqs` sequences of up to `length` tokens."""

    def tiles(
        self, specs: Specs, format: KVFormat, block_size: int, dtype: Encoding, device: Device
    ) -> Tiles | None:
        """None where the kernels choose for themselves."""

    def pieces(self, spec: LayerSpec, format: LayerFormat, block_size: int) -> list[Piece]:
        """One block of one layer, with scales and padding."""

    def state_bytes(self, spec: StateSpec, dtype: Encoding) -> int:
        """One slot of one recurrent layer."""

    def weights_bytes(self, table: list[Weight], dtype: Encoding) -> int: ...

    def adapters_bytes(self, graph: Graph, dtype: Encoding) -> int:
        """All the slots of its sites."""

    def working_bytes(
        self, graph: Graph, tokens: int, seqs: int, dtype: Encoding, device: Device
    ) -> int:
        """The most that a step needs beside the weights and the cache."""

    def resident_bytes(self, size: int) -> int:
        """What an allocation takes from the device, in whole pages."""


class BlockLayout(NamedTuple):
    """Where layers lie in a block. Those of a group follow each other, and groups overlie."""

    group_of: dict[int, int]
    offsets: dict[int, list[int]]  # of a layer's pieces, each in bytes of its own kind
    sizes: Counter[Hashable]  # of a block, by kind
    layer_bytes: dict[int, int]
    scratch: bool = False  # an encoder's layers all overlie each other

    @property
    def block_bytes(self) -> int:
        return self.sizes.total()

    @property
    def lone(self) -> bool:
        return len(set(self.group_of.values())) == 1 and not self.scratch

    @property
    def regions(self) -> list[int]:
        """A block's bytes in each part of the memory that may be allocated apart."""
        return list(self.layer_bytes.values()) if self.lone else [self.block_bytes]

    def in_bytes(self, layer: int, blocks: int) -> tuple[int, int]:
        """Where memory is of one kind: a layer's start in it, and the stride of its blocks.

        A lone group gives each layer a region of its own, and a stride of 0 to say so.
        """
        [offset] = self.offsets[layer]
        return (offset * blocks, 0) if self.lone else (offset, self.block_bytes)


def arrange(groups: tuple[CacheGroup, ...], pieces: Mapping[int, list[Piece]]) -> BlockLayout:
    """`pieces` are those of the layers that a rank has."""
    found = BlockLayout({}, {}, Counter(), layer_bytes(pieces), groups[0].scratch)
    for index, group in enumerate(groups):
        used: Counter[Hashable] = Counter()
        for layer in filter(pieces.__contains__, group.layers):
            found.group_of[layer], found.offsets[layer] = index, []
            if group.scratch:
                used.clear()
            for kind, size in pieces[layer]:
                found.offsets[layer].append(used[kind])
                used[kind] += size
            found.sizes.update(used - found.sizes)
    return found


def arrange_plan(plan: Plan, specs: Specs, layout: Any) -> BlockLayout:
    return arrange(plan.groups, all_pieces(specs, plan.kv_format, plan.block_size, layout))


def all_pieces(specs: Specs, format: KVFormat, size: int, layout: Any) -> dict[int, list[Piece]]:
    """Of one block of each of `KVFormat.parts`."""
    parts = format.parts(specs).items()
    return {i: layout.pieces(specs[layer_of(i)], each, size) for i, each in parts}


def layer_bytes(pieces: Mapping[int, list[Piece]]) -> dict[int, int]:
    return {layer: sum(size for _, size in each) for layer, each in pieces.items()}


def allocated_format(plan: Plan, layers: range, found: Mapping[int, LayerFormat]) -> KVFormat:
    """For a report. A layer without attention has no cache to read a format off."""
    return KVFormat(tuple(found.get(each, plan.kv_format.layers[each]) for each in layers))


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def block_size(wanted: int, unit: int, where: str) -> int:
    if wanted % unit:
        raise OctavoError(
            f"--block-size must be a multiple of {unit} on {where}. Pass {round_up(wanted, unit)}."
        )
    return wanted


def no_tiles(*_: object) -> None:
    return None


def plain_state_bytes(spec: StateSpec, dtype: Encoding) -> int:
    heads, _, keys, values = spec.recurrence or (0, 0, 0, 0)
    return 4 * spec.history * spec.channels + heads * keys * values * dtype.bits // 8


def plain_adapters_bytes(graph: Graph, dtype: Encoding) -> int:
    def values(op: ops.Matmul | ops.Embed) -> int:
        weight, (_, slots, rank) = op.weight, op.lora or ("", 0, 0)
        sections = len(weight.sections) if isinstance(op, ops.Matmul) else 1
        return slots * rank * (weight.rows + sections * (weight.columns or 0))

    return sum(map(values, graph.sites.values())) * dtype.bits // 8


def plain_weights_bytes(table: list[Weight], dtype: Encoding) -> int:
    return sum(plain_weight_bytes(weight, dtype) for weight in table)


def plain_weight_bytes(weight: Weight, dtype: Encoding) -> int:
    columns, format = weight.columns, weight.format
    if columns is None or format is None:
        return weight.depth * weight.rows * (columns * dtype.bits // 8 if columns else 4)
    row = -(-columns * format.codes.bits // 8) + 4 * format.row_factors
    row += format.groups(columns) * (format.scales.bits // 8 + format.zero_points)
    return weight.depth * (weight.rows * row + 4 * columns * format.reordered)


def cut_at_logits(graph: Graph) -> tuple[Graph, Graph]:
    """Before the matmul with the head. The second part is empty if there is none."""
    return graph.cut(graph.head.id) if graph.head else (graph, Graph(()))


def framework_widths(graph: Graph, attention: Callable[[LayerSpec], int]) -> tuple[int, int]:
    """The float32 values that a framework holds for a token, and for a row of logits.

    `attention` is what that takes besides its result. A framework frees less promptly than it
    might, and so is given twice the peak.
    """

    def scratch(node: Node) -> int:
        if isinstance(node.op, ops.Matmul) and node.op.activation:
            return node.op.weight.rows
        if isinstance(node.op, ops.Experts):
            return node.op.top * (node.op.up.rows + node.op.down.rows)
        if isinstance(node.op, ops.Convolution | ops.Recurrence):
            return 3 * node.width
        return attention(node.op.spec) if isinstance(node.op, ops.Attention) else 0

    body, head = (peak(part, lambda node: node.width, scratch) for part in cut_at_logits(graph))
    return 2 * body, head
