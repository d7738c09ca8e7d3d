"""True sizes on the CPU, with padding. The kernels' headers describe the layouts."""

import math
from typing import NamedTuple

from octavo.backends import sizes
from octavo.backends.sizes import round_up as round_up
from octavo.spec.config import ModelConfig
from octavo.spec.devices import Device
from octavo.spec.errors import OctavoError
from octavo.spec.formats import Encoding, LayerFormat
from octavo.spec.model import Weight, WeightFormat

SIDE = 16  # of the micro-tiles that weights, keys and values are stored in
PANEL = 2 * SIDE
_SLICE = 768  # the most columns that share a unit in fixed point
_TILE_ROWS = 12  # a multiple of every instruction set's
_MAX_HEAD_SIZE = 512
_HUGE_PAGE = 2 * 2**20
_SPLIT_ATTENTION_BYTES = 2**20  # of long contexts' partial results, for each of 16 threads or more

tiles = sizes.no_tiles


def block_size(wanted: int | None, length: int, seqs: int) -> int:
    return sizes.block_size(wanted or SIDE, SIDE, "a CPU")


def block_bytes(config: ModelConfig, format: LayerFormat, block_size: int) -> int:
    if config.head_size > _MAX_HEAD_SIZE:
        raise OctavoError(
            f"the CPU kernels take heads of up to {_MAX_HEAD_SIZE} values, and this model's have "
            f"{config.head_size}. Pass --device reference."
        )
    size = config.head_size
    vectors = (round_up(size, SIDE) * each.bits // 8 + 2 * each.groups(size) for each in format)
    return block_size * config.kv_heads * sum(vectors)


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
    rows = round_up(weight.rows, PANEL)  # the halves of a gated one are padded to SIDE each
    if weight.columns is None:
        return 4 * rows
    format, width = weight.format, round_up(weight.columns, SIDE)
    if format is None:
        return rows * (width * dtype.bits // 8 + (dtype is Encoding.BFLOAT16) * _units(width))
    _, width, run = runs(weight.columns, format)
    exact = dtype is Encoding.FLOAT32
    header = (4 if exact or format.codes is Encoding.E4M3 else 2) + 2 * format.zero_points
    row = width * format.codes.bits // 8 + width // run * header
    return rows * (row if exact else row + _units(width))


def _units(width: int) -> int:
    """What a row takes beside its integers in fixed point."""
    return 4 * -(-width // _SLICE)


def weights_bytes(table: list[Weight], dtype: Encoding) -> int:
    return sum(weight_bytes(weight, dtype) for weight in table)


def buffer_bytes(rows: int, width: int) -> int:
    """Room for activations in either of the kernels' forms."""
    return 4 * round_up(rows, _TILE_ROWS) * round_up(width, PANEL)


def logits_rows(tokens: int, seqs: int) -> int:
    """How many rows get their logits at a time. Scoring a prompt takes several chunks."""
    return min(max(seqs, 64), 256, tokens)


def working_bytes(
    config: ModelConfig,
    tokens: int,
    seqs: int,
    dtype: Encoding = Encoding.FLOAT32,
    device: Device | None = None,
) -> int:
    """What the fullest step touches: the recorder's buffers and the kernels' scratch."""
    # With bfloat16 instructions, what only a matmul reads fills half of its buffer.
    shrink = 2 if device and dtype is Encoding.BFLOAT16 and dtype in device.native else 1
    operands = (config.hidden_size, config.heads * config.head_size, config.mlp_size)

    # Before a matmul in fixed point, its input is copied into one more buffer.
    staged = config.quantization is not None or (dtype is Encoding.BFLOAT16 and shrink == 1)

    def buffers(rows: int, *widths: int) -> int:
        touched = [buffer_bytes(rows, width) for width in widths]
        if staged:
            copies = (buffer_bytes(rows, width) for width in set(operands))
            touched += (size if dtype is Encoding.FLOAT32 else size * 65 // 128 for size in copies)
        touched += (buffer_bytes(rows, width) // shrink for width in operands)
        return sum(map(resident_bytes, touched))

    body = buffers(tokens, config.hidden_size, config.qkv_size, config.head_size)
    head = buffers(logits_rows(tokens, seqs), config.hidden_size, config.vocab_size)
    threads = device.threads if device else 1
    scratch = threads * (2**20 + 8 * config.vocab_size) + max(threads, 16) * _SPLIT_ATTENTION_BYTES
    return body + head + scratch


def resident_bytes(size: int) -> int:
    """The memory behind an allocation once all of it is touched."""
    return round_up(size, _HUGE_PAGE) if size >= _HUGE_PAGE else size
