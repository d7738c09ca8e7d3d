"""True sizes on the CPU, with padding. The kernels' headers describe the layouts."""

from octavo.backends import sizes
from octavo.backends.sizes import round_up as round_up
from octavo.spec.config import ModelConfig
from octavo.spec.devices import Device
from octavo.spec.errors import OctavoError
from octavo.spec.formats import Encoding, LayerFormat
from octavo.spec.model import Weight

SIDE = 16  # of the squares that weights, keys and values are stored in
_PANEL = 2 * SIDE
_TILE_ROWS = 12  # a multiple of every instruction set's
_MAX_HEAD_SIZE = 512
_HUGE_PAGE = 2 * 2**20
_SPLIT_ATTENTION_BYTES = 16 * 2**20  # the most that the partial results of long contexts take

tiles = sizes.no_tiles


def block_size(wanted: int | None, length: int, seqs: int) -> int:
    return sizes.block_size(wanted or SIDE, SIDE, "a CPU")


def block_bytes(config: ModelConfig, format: LayerFormat, block_size: int) -> int:
    if config.head_size > _MAX_HEAD_SIZE:
        raise OctavoError(
            f"the CPU kernels take heads of up to {_MAX_HEAD_SIZE} values, and this model's have "
            f"{config.head_size}. Pass --device reference."
        )
    padded = round_up(config.head_size, SIDE)
    return block_size * config.kv_heads * sum(each.vector_bytes(padded) for each in format)


def weight_bytes(weight: Weight, dtype: Encoding) -> int:
    rows = round_up(weight.rows, _PANEL)  # the halves of a gated one are padded to SIDE each
    if weight.columns is None:
        return 4 * rows
    return rows * round_up(weight.columns, SIDE) * dtype.bits // 8


def weights_bytes(table: list[Weight], dtype: Encoding) -> int:
    return sum(weight_bytes(weight, dtype) for weight in table)


def buffer_bytes(rows: int, width: int) -> int:
    """Room for activations in either of the kernels' forms."""
    return 4 * round_up(rows, _TILE_ROWS) * round_up(width, _PANEL)


def picked_rows(tokens: int, seqs: int) -> int:
    """How many rows get their logits at a time. Scoring a prompt takes several turns."""
    return min(max(seqs, 64), 256, tokens)


def working_bytes(
    config: ModelConfig,
    tokens: int,
    seqs: int,
    dtype: Encoding = Encoding.FLOAT32,
    device: Device | None = None,
) -> int:
    """What the fullest step touches: the recorder's buffers and the kernels' scratch."""
    # With bfloat16 instructions, what only a product reads fills half of its buffer.
    shrink = 2 if device and dtype is Encoding.BFLOAT16 and dtype in device.native else 1
    operands = (config.hidden_size, config.heads * config.head_size, config.mlp_size)

    def buffers(rows: int, *widths: int) -> int:
        touched = [buffer_bytes(rows, width) for width in widths]
        touched += (buffer_bytes(rows, width) // shrink for width in operands)
        return sum(map(resident_bytes, touched))

    body = buffers(tokens, config.hidden_size, config.qkv_size, config.head_size)
    head = buffers(picked_rows(tokens, seqs), config.hidden_size, config.vocab_size)
    scratch = (device.threads if device else 1) * (2**20 + 8 * config.vocab_size)
    return body + head + scratch + _SPLIT_ATTENTION_BYTES


def resident_bytes(size: int) -> int:
    """The memory behind an allocation once all of it is touched."""
    return round_up(size, _HUGE_PAGE) if size >= _HUGE_PAGE else size
