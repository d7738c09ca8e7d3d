"""What the engine knows about a model, whichever family it is of."""

from collections import Counter
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from octavo.spec.formats import Encoding
from octavo.spec.profile import Profile


class Activation(Enum):
    SILU = "silu"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    RELU = "relu"


@dataclass(frozen=True)
class Rope:
    """Channels i and i + head_size / 2 rotate by position * frequencies[i], and grow by `scale`."""

    frequencies: tuple[float, ...]
    scale: float = 1.0


@dataclass(frozen=True)
class WeightFormat:
    """How a quantized matrix is kept. `backends/reference/weights.py` defines it."""

    codes: Encoding  # INT4, INT8 or E4M3
    group: int  # columns that share a scale in each row; the last group may be short
    scales: Encoding  # FLOAT16, BFLOAT16 or FLOAT32
    zero_points: bool = False  # only with integer codes
    reordered: bool = False

    def groups(self, columns: int) -> int:
        return -(-columns // self.group)


class Packing(Enum):
    """How a checkpoint lays a quantized matrix out. `checkpoint/matrices.py` reads each."""

    AT_LOAD = auto()  # not at all: it is quantized as it is read
    GPTQ = auto()  # with each zero point less one
    GPTQ_V2 = auto()
    AWQ = auto()
    WORDS = auto()  # compressed-tensors' pack-quantized
    BYTES = auto()  # a code in each byte, in the shape of the matrix


class Storage(NamedTuple):
    """A quantized matrix as its checkpoint has it."""

    packing: Packing
    format: WeightFormat
    block_rows: int = 1  # rows that share their scales


@dataclass(frozen=True)
class Quantization:
    """The matrices that are quantized, by the `source` of a part."""

    method: str
    storage: dict[str, Storage] = field(hash=False, repr=False)
    formats: dict[str, WeightFormat] = field(hash=False, repr=False)  # by a weight's first part
    mlp_unit: int = 1  # a rank's share of the MLP is a multiple of it, so that no group is cut
    notes: tuple[str, ...] = ()  # for the log

    @property
    def bits(self) -> int:
        """Of most matrices."""
        return Counter(each.format.codes.bits for each in self.storage.values()).most_common()[0][0]

    @property
    def at_load(self) -> bool:
        return any(each.packing is Packing.AT_LOAD for each in self.storage.values())


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    stored_dtype: Encoding
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    max_length: int
    norm_epsilon: float
    activation: Activation
    tied: bool  # the output head is the embedding table
    windows: tuple[int | None, ...]  # for each layer, the tokens that a query sees, with its own
    score_scales: tuple[float, ...]  # for each layer, the factor on q·k
    rope: Rope | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    quantization: Quantization | None = None
    fp8_cache: bool = False  # the checkpoint was made for an FP8 cache, which `auto` then is
    cache_profile: Profile | None = None  # what --kv-cache-profile names, once it is read
    warnings: tuple[str, ...] = field(default=(), compare=False)  # about the checkpoint

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    def shard(self, ranks: int) -> "ModelConfig":
        """The model as the fullest of some tensor-parallel ranks sees it."""
        unit = self.quantization.mlp_unit if self.quantization and ranks > 1 else 1
        return replace(
            self,
            heads=self.heads // ranks,
            kv_heads=max(self.kv_heads // ranks, 1),
            mlp_size=-(-self.mlp_size // (ranks * unit)) * unit,
            vocab_size=-(-self.vocab_size // ranks),
        )
