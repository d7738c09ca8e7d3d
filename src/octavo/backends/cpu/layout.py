"""True sizes on the CPU, with padding. The kernels' headers describe the layouts."""

import math
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from octavo.backends import sizes
from octavo.backends.cpu import lowering
from octavo.backends.sizes import round_up as round_up
from octavo.spec import ops
from octavo.spec.devices import Device
from octavo.spec.errors import OctavoError
from octavo.spec.formats import Encoding, LayerFormat
from octavo.spec.graph import Graph
from octavo.spec.layers import LayerSpec, StateSpec
from octavo.spec.weights import Role, Weight, WeightFormat

SIDE = 16  # of the micro-tiles that weights, keys and values are stored in
PANEL = 2 * SIDE
_SLICE = 768  # the most columns that share a unit in fixed point
_TILE_ROWS = 48  # a multiple of every instruction set's
_TILE_BYTES = 1024
_GROUP_ROWS, _GROUPS_PER_THREAD = 256, 8  # the most, for experts
_MAX_HEAD_SIZE = 512
_HUGE_PAGE = 2 * 2**20
_SPLIT_ATTENTION_BYTES = 2**20  # of long contexts' partial results, for each of 16 threads or more

program = lowering.program
tiles = sizes.no_tiles


def block_size(wanted: int | None, length: int, seqs: int) -> int:
    return sizes.block_size(wanted or SIDE, SIDE, "a CPU")


def pieces(spec: LayerSpec, format: LayerFormat, block_size: int) -> list[sizes.Piece]:
    if spec.head_size > _MAX_HEAD_SIZE:
        raise OctavoError(
            f"the CPU kernels take heads of up to {_MAX_HEAD_SIZE} values, and this model's have "
            f"{spec.head_size}. Pass --device reference."
        )
    vectors = (round_up(n, SIDE) * e.bits // 8 + 2 * e.groups(n) for e, n in format.sides(spec))
    return [(None, block_size * spec.kv_heads * sum(vectors))]


def state_parts(spec: StateSpec, dtype: Encoding) -> tuple[int, int]:
    """The bytes of the convolution's, and of the recurrence's."""
    heads, _, keys, values = spec.recurrence or (0, 0, 0, 0)
    matrices = heads * keys * round_up(values, PANEL) * dtype.bits // 8
    return 4 * spec.history * round_up(spec.channels, PANEL), matrices


def state_bytes(spec: StateSpec, dtype: Encoding) -> int:
    return sum(state_parts(spec, dtype))


def by_head(weight: Weight, transposed: bool) -> Weight:
    """The weight of a `HeadMatmul` as it is kept: a stack, with a matrix for each head."""
    shape = weight.rows // weight.heads, weight.columns or 0
    rows, columns = shape[::-1] if transposed else shape
    return replace(weight, sections=(rows,), columns=columns, experts=weight.heads, role=Role.QKV)


class Runs(NamedTuple):
    """How a quantized row is stored: in runs of up to 128 columns, each with a scale."""

    group: int  # stored columns for each of the format's groups, with padding
    width: int
    run: int


def runs(columns: int, format: WeightFormat) -> Runs:
    group, groups = round_up(format.group, SIDE), format.groups(columns)
    width = (groups - 1) * group + round_up(columns - (groups - 1) * format.group, SIDE)
    return Runs(group, width, math.gcd(group, width, 8 * SIDE))


def weight_bytes(weight: Weight, dtype: Encoding) -> int:
    if weight.taps:
        return 4 * weight.taps * round_up(weight.rows // weight.taps, PANEL)
    if weight.role is Role.LATENT:  # it has room for either way round
        return max(weight_bytes(by_head(weight, each), dtype) for each in (False, True))
    rows = weight.depth * round_up(weight.rows, PANEL)  # or the halves of a gated one to SIDE
    if weight.columns is None:
        return 4 * rows
    format, width = weight.format, round_up(weight.columns, SIDE)
    if format is None:
        if dtype is not Encoding.BFLOAT16:
            return rows * width * dtype.bits // 8
        return rows * max(2 * width + _units(width), 2 * round_up(width, PANEL))  # AMX pads more
    _, width, run = runs(weight.columns, format)
    exact = dtype is Encoding.FLOAT32
    header = (4 if exact or format.codes is Encoding.E4M3 else 2) + 2 * format.zero_points
    row = width * format.codes.bits // 8 + width // run * header
    return rows * (row if exact else row + _units(width))


def _units(width: int) -> int:
    """What a row takes beside its integers in fixed point."""
    return 4 * -(-width // _SLICE)


class SiteShape(NamedTuple):
    inputs: int
    sections: tuple[int, ...]  # of the outputs
    gated: bool

    @property
    def panels(self) -> int:
        return -(-sum(self.sections) // PANEL)

    @property
    def aligned(self) -> bool:
        """No micro-tile has outputs of two sections. Else they count as one, of a higher rank."""
        half = sum(self.sections) // 2 if self.gated else math.inf
        return all(end % half % SIDE == 0 for end in accumulate(self.sections[:-1]))


def site_shape(op: ops.Matmul | ops.Embed) -> SiteShape:
    weight, columns = op.weight, op.weight.columns or 0
    if isinstance(op, ops.Embed):
        return SiteShape(weight.rows, (columns,), False)
    return SiteShape(columns, weight.sections, bool(op.activation and op.activation.gated))


def slot_bytes(op: ops.Matmul | ops.Embed, dtype: Encoding) -> int:
    shape, rank = site_shape(op), round_up(op.lora.rank if op.lora else 0, 2)
    ranks = len(shape.sections) * rank
    a = round_up(ranks, SIDE) * round_up(shape.inputs, PANEL)
    b = shape.panels * PANEL * (rank if shape.aligned else ranks)
    return (a + b) * dtype.bits // 8 + _TILE_BYTES  # AMX reads whole tiles


def adapters_bytes(graph: Graph, dtype: Encoding) -> int:
    return sum(op.lora.slots * slot_bytes(op, dtype) for op in graph.sites.values() if op.lora)


def _products_bytes(op: ops.Matmul | ops.Embed, tokens: int) -> int:
    """Of rows with their adapters' A. Each adapter has whole tiles."""
    _, slots, rank = op.lora or ("", 0, 0)
    return buffer_bytes(tokens + slots * SIDE, len(site_shape(op).sections) * round_up(rank, PANEL))


def weights_bytes(table: list[Weight], dtype: Encoding) -> int:
    return sum(weight_bytes(weight, dtype) for weight in table)


def buffer_bytes(rows: int, width: int) -> int:
    """Room for activations in either of the kernels' forms."""
    return 4 * round_up(rows, _TILE_ROWS) * round_up(width, PANEL)


def logits_rows(tokens: int, seqs: int) -> int:
    """How many rows get their logits at a time. Scoring a prompt takes several chunks."""
    return min(max(seqs, 64), 256, tokens)


def working_bytes(graph: Graph, tokens: int, seqs: int, dtype: Encoding, device: Device) -> int:
    """What the fullest step touches: the recorder's buffers and the kernels' scratch."""
    # With bfloat16 instructions, an operand fills half of its buffer.
    shrink = 2 if dtype is Encoding.BFLOAT16 and dtype in device.native else 1
    buffers, rows = lowering.buffers(graph), (tokens, logits_rows(tokens, seqs))
    touched = [
        buffer_bytes(rows[kind.selected], kind.width) // (shrink if kind.operand else 1)
        for kind, _ in set(buffers.values())
    ]
    staged, fixed = set(), dtype is Encoding.BFLOAT16 and shrink == 1
    results, sorted_rows, factors = {}, 0, 0
    for node in graph:
        op, selected = node.op, buffers[node.id][0].selected
        # Before a matmul of integers, its input is copied into one more buffer.
        if isinstance(op, ops.Matmul) and (op.weight.format or fixed):
            codes = op.weight.format and op.weight.format.codes  # which may decide its type
            staged.add((rows[selected], op.weight.columns or 0, selected, codes))
        elif isinstance(op, ops.Recurrence):
            factors = 16 * tokens * op.spec.heads
        elif isinstance(op, ops.AllGather):
            touched.append(buffer_bytes(rows[selected], node.width))
        elif isinstance(op, ops.Experts):
            results[op.top, node.width, selected] = buffer_bytes(
                rows[selected] * op.top, node.width
            )
            sorted_rows = max(sorted_rows, _sorted_bytes(op, rows[selected], device.threads))
    touched += (*results.values(), sorted_rows, factors)
    touched.append(max((_products_bytes(op, tokens) for op in graph.sites.values()), default=0))
    copies = (buffer_bytes(count, width) for count, width, *_ in staged)
    touched += (size if dtype is Encoding.FLOAT32 else size * 65 // 128 for size in copies)
    touched += (buffer_bytes(tokens, 2 * len(each.frequencies)) for each in graph.ropes)
    latent = any(spec.rope_size for spec in graph.specs.values())
    scratch = device.threads * ((9 if latent else 3) * 2**19 + 8 * graph.output.width)
    scratch += max(device.threads, 16) * _SPLIT_ATTENTION_BYTES
    return sum(map(resident_bytes, touched)) + scratch


def _sorted_bytes(op: ops.Experts, tokens: int, threads: int) -> int:
    """The operands of the groups that run at a time."""
    pairs = tokens * op.top
    padded = pairs + min(pairs, op.up.experts) * _TILE_ROWS
    rows = min(padded, _GROUPS_PER_THREAD * threads * _GROUP_ROWS) + threads * _GROUP_ROWS
    return buffer_bytes(rows, op.down.rows + 2 * (op.down.columns or 0))


def resident_bytes(size: int) -> int:
    """The memory behind an allocation once all of it is touched."""
    return round_up(size, _HUGE_PAGE) if size >= _HUGE_PAGE else size
