"""The decisions that are made once, before any weight is read."""

from dataclasses import dataclass

from octavo.spec.config import ModelConfig
from octavo.spec.formats import Encoding, KVFormat


@dataclass(frozen=True)
class Device:
    name: str
    backend: str
    memory_bytes: int
    threads: int = 1
    isa: str = "auto"


@dataclass(frozen=True)
class Plan:
    config: ModelConfig
    device: Device
    dtype: Encoding
    kv_format: KVFormat
    block_size: int
    blocks: int  # that sequences may use; the null block is allocated besides
    block_bytes: int  # over all layers, with scales and padding
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    prefix_caching: bool
    chunked_prefill: bool
    by_priority: bool
    weights_bytes: int
    working_bytes: int
    warnings: tuple[str, ...] = ()

    @property
    def cache_tokens(self) -> int:
        return self.blocks * self.block_size

    @property
    def cache_bytes(self) -> int:
        return (self.blocks + 1) * self.block_bytes


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:,.2f} GiB"
