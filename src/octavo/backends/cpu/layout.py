"""True sizes on the CPU, with padding. The kernels' headers describe the layouts."""

from octavo.spec.config import ModelConfig
from octavo.spec.errors import OctavoError
from octavo.spec.formats import Encoding, LayerFormat
from octavo.spec.model import Weight

SIDE = 16  # of the squares that weights, keys and values are stored in
_PANEL = 2 * SIDE
_TILE_ROWS = 12  # a multiple of every instruction set's
_MAX_HEAD_SIZE = 512


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def block_size(wanted: int | None) -> int:
    if wanted and wanted % SIDE:
        raise OctavoError(
            f"--block-size must be a multiple of {SIDE} on a CPU. Pass {round_up(wanted, SIDE)}."
        )
    return wanted or SIDE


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


def working_bytes(config: ModelConfig, tokens: int, seqs: int) -> int:
    shared = (*(config.hidden_size,) * 2, config.heads * config.head_size, config.mlp_size)
    body = (*shared, config.qkv_size, config.head_size)
    head = (*shared, config.vocab_size)
    return sum(buffer_bytes(tokens, width) for width in body) + sum(
        buffer_bytes(picked_rows(tokens, seqs), width) for width in head
    )
