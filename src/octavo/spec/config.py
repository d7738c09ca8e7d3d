"""What the engine knows about a model, whichever family it is of."""

from dataclasses import dataclass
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

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size
