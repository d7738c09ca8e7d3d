"""Sizes in the reference back end, which pads nothing."""

from octavo.spec.config import ModelConfig
from octavo.spec.formats import Encoding, LayerFormat
from octavo.spec.model import Weight


def block_size(wanted: int | None) -> int:
    return wanted or 16


def block_bytes(config: ModelConfig, format: LayerFormat, block_size: int) -> int:
    return block_size * config.kv_heads * sum(e.vector_bytes(config.head_size) for e in format)


def weights_bytes(table: list[Weight], dtype: Encoding) -> int:
    """Weights are rounded to `dtype`, but kept in float32."""
    return sum(4 * weight.rows * (weight.columns or 1) for weight in table)


def working_bytes(config: ModelConfig, tokens: int, seqs: int) -> int:
    """An estimate: NumPy makes temporaries."""
    return 4 * tokens * (config.vocab_size + 6 * config.mlp_size + 4 * config.qkv_size)
