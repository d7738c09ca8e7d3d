"""Sizes on a TPU, where a layer's keys and its values are each [pages, page, heads * head size].

With the heads side by side, a head of 64 values is not padded to the 128 lanes of a register.
"""

from octavo.backends import sizes
from octavo.spec.config import ModelConfig
from octavo.spec.formats import LayerFormat

_LANES = 128
_PAGE = 256  # so that the block tables of 256 sequences of 131,072 tokens fit scalar memory

weights_bytes = sizes.plain_weights_bytes
working_bytes = sizes.framework_working_bytes


def block_size(wanted: int | None) -> int:
    return sizes.block_size(wanted or _PAGE, 16, "a TPU")


def block_bytes(config: ModelConfig, format: LayerFormat, block_size: int) -> int:
    row = sizes.round_up(config.kv_heads * config.head_size, _LANES)
    return block_size * sum(row * e.bits // 8 + 4 * config.kv_heads * e.scaled for e in format)


def resident_bytes(size: int) -> int:
    return size
