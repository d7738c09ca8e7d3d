"""Sizes in the reference back end, which pads nothing."""

from octavo.backends import sizes
from octavo.graph.selection import select_for_head
from octavo.graph.sharding import lower
from octavo.spec.config import ModelConfig
from octavo.spec.devices import Device
from octavo.spec.formats import Encoding, LayerFormat
from octavo.spec.graph import Graph
from octavo.spec.layers import LayerSpec
from octavo.spec.weights import Weight

tiles = sizes.no_tiles
state_bytes = sizes.plain_state_bytes


def program(config: ModelConfig, ranks: int, layers: range) -> Graph:
    return lower(config, ranks, layers, select_for_head)


def pieces(spec: LayerSpec, format: LayerFormat, block_size: int) -> list[sizes.Piece]:
    """Keys and values, each in an array of its type and shape."""
    heads, sides = spec.kv_heads, format.sides(spec)
    return [((each, heads, n), block_size * heads * each.vector_bytes(n)) for each, n in sides]


def block_size(wanted: int | None, length: int, seqs: int) -> int:
    return wanted or 16


def weights_bytes(table: list[Weight], dtype: Encoding) -> int:
    """Weights are rounded to `dtype`, but kept in float32."""
    return sum(4 * weight.depth * weight.rows * (weight.columns or 1) for weight in table)


def adapters_bytes(graph: Graph, dtype: Encoding) -> int:
    return sizes.plain_adapters_bytes(graph, Encoding.FLOAT32)


def working_bytes(graph: Graph, tokens: int, seqs: int, dtype: Encoding, device: Device) -> int:
    """An estimate: NumPy makes temporaries."""
    return 4 * tokens * sum(sizes.framework_widths(graph, lambda spec: sum(spec.sections)))


def resident_bytes(size: int) -> int:
    return size
