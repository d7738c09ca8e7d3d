"""What the engine knows about a model, whichever family it is of."""

from dataclasses import dataclass, replace
from enum import Enum

from octavo.spec.formats import Encoding


class Activation(Enum):
    SILU = "silu"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    RELU = "relu"


@dataclass(frozen=True)
class Rotary:
    """Channels i and i + head_size / 2 turn by position * frequencies[i], and grow by `scale`."""

    frequencies: tuple[float, ...]
    scale: float = 1.0


@dataclass(frozen=True)
class Quantization:
    """How the matrices of a checkpoint's layers are stored."""

    method: str
    bits: int
    group: int | None = None  # inputs that share a scale; None for all of them
    group_rows: int | None = 1  # outputs that share it; None for all of them
    scale_bits: int = 16
    zero_points: bool = False  # one beside each scale, of `bits` bits
    reordered: bool = False  # an int32 for each input names its group
    head: bool = False  # the output head is quantized too
    skipped: tuple[str, ...] = ()  # patterns that match the names of unquantized modules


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
    rotary: Rotary | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    quantization: Quantization | None = None
    fp8_cache: bool = False  # the checkpoint was made for an FP8 cache, which `auto` then is

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    def shard(self, ranks: int) -> "ModelConfig":
        """The model as the fullest of some tensor-parallel ranks sees it."""
        return replace(
            self,
            heads=self.heads // ranks,
            kv_heads=max(self.kv_heads // ranks, 1),
            mlp_size=-(-self.mlp_size // ranks),
            vocab_size=-(-self.vocab_size // ranks),
        )
