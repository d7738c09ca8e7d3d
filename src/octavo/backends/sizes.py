"""What a back end's `layout` module tells the planner, and the sums that several have in common."""

from typing import Protocol

from octavo.spec.config import ModelConfig
from octavo.spec.devices import Device
from octavo.spec.errors import OctavoError
from octavo.spec.formats import Encoding, KVFormat, LayerFormat
from octavo.spec.model import Weight
from octavo.spec.plan import Tiles


class Layout(Protocol):
    """Sizes on one rank, whose share of the model `config` describes."""

    def block_size(self, wanted: int | None, length: int, seqs: int) -> int:
        """For steps of `seqs` sequences of up to `length` tokens."""

    def tiles(
        self, config: ModelConfig, format: KVFormat, block_size: int, device: Device
    ) -> Tiles | None:
        """None where the kernels choose for themselves."""

    def block_bytes(self, config: ModelConfig, format: LayerFormat, block_size: int) -> int:
        """One block of one layer, with scales and padding."""

    def weights_bytes(self, table: list[Weight], dtype: Encoding) -> int: ...

    def working_bytes(
        self, config: ModelConfig, tokens: int, seqs: int, dtype: Encoding, device: Device
    ) -> int:
        """The most that a step needs beside the weights and the cache."""

    def resident_bytes(self, size: int) -> int:
        """What an allocation takes from the device, in whole pages."""


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def block_size(wanted: int, unit: int, where: str) -> int:
    if wanted % unit:
        raise OctavoError(
            f"--block-size must be a multiple of {unit} on {where}. Pass {round_up(wanted, unit)}."
        )
    return wanted


def no_tiles(config: ModelConfig, format: KVFormat, block_size: int, device: Device) -> None:
    return None


def plain_block_bytes(config: ModelConfig, format: LayerFormat, block_size: int) -> int:
    return block_size * config.kv_heads * sum(e.vector_bytes(config.head_size) for e in format)


def plain_weights_bytes(table: list[Weight], dtype: Encoding) -> int:
    return sum(plain_weight_bytes(weight, dtype) for weight in table)


def plain_weight_bytes(weight: Weight, dtype: Encoding) -> int:
    columns, format = weight.columns, weight.format
    if columns is None or format is None:
        return weight.rows * (columns * dtype.bits // 8 if columns else 4)
    row = -(-columns * format.codes.bits // 8)
    row += format.groups(columns) * (format.scales.bits // 8 + format.zero_points)
    return weight.rows * row + 4 * columns * format.reordered


def framework_working_bytes(
    config: ModelConfig, tokens: int, seqs: int, dtype: Encoding, device: Device
) -> int:
    """An estimate for a framework that holds one layer's tensors at a time, and sorts to sample."""
    layer = 4 * config.hidden_size + 2 * config.qkv_size + 3 * config.mlp_size
    logits = 4 * config.vocab_size * min(max(seqs, 64), tokens)
    return tokens * layer * dtype.bits // 8 + 4 * logits  # as they come, scaled, sorted, summed
