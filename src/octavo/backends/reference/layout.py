"""Sizes in the reference back end, which pads nothing."""

from octavo.backends import sizes
from octavo.spec.config import ModelConfig
from octavo.spec.devices import Device
from octavo.spec.formats import Encoding
from octavo.spec.model import Weight

block_bytes = sizes.plain_block_bytes
tiles = sizes.no_tiles


def block_size(wanted: int | None, length: int, seqs: int) -> int:
    return wanted or 16


def weights_bytes(table: list[Weight], dtype: Encoding) -> int:
    """Weights are rounded to `dtype`, but kept in float32."""
    return sum(4 * weight.rows * (weight.columns or 1) for weight in table)


def working_bytes(
    config: ModelConfig, tokens: int, seqs: int, dtype: Encoding, device: Device
) -> int:
    """An estimate: NumPy makes temporaries."""
    return 4 * tokens * (config.vocab_size + 6 * config.mlp_size + 4 * config.qkv_size)


def resident_bytes(size: int) -> int:
    return size
