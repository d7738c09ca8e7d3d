"""Number formats. This is the only place that knows their names."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from octavo.spec import values


class Encoding(Enum):
    """How one number is stored."""

    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    E4M3 = "fp8_e4m3"
    E4M3FNUZ = "fp8_e4m3fnuz"  # AMD MI300's: `fp8` stands for it there, and no flag names it
    E5M2 = "fp8_e5m2"
    INT8 = "int8"

    @property
    def bits(self) -> int:
        return {Encoding.FLOAT32: 32, Encoding.BFLOAT16: 16, Encoding.FLOAT16: 16}.get(self, 8)

    @property
    def scaled(self) -> bool:
        """Whether each token's head vector comes with a float32 scale."""
        return self is Encoding.INT8

    def vector_bytes(self, size: int) -> int:
        """Bytes for one head vector, with its scale."""
        return size * self.bits // 8 + 4 * self.scaled


class LayerFormat(NamedTuple):
    k: Encoding
    v: Encoding


@dataclass(frozen=True)
class KVFormat:
    """The encodings of keys and values, layer by layer."""

    layers: tuple[LayerFormat, ...]

    @classmethod
    def uniform(cls, encoding: Encoding, layers: int) -> "KVFormat":
        return cls((LayerFormat(encoding, encoding),) * layers)

    def __str__(self) -> str:
        return "+".join(dict.fromkeys(each.value for layer in self.layers for each in layer))


parse_dtype = values.choice(
    ["auto", "bfloat16", "float16", "float32"], half="float16", float="float32"
)

CACHE_DTYPES = tuple(each.value for each in Encoding if each is not Encoding.E4M3FNUZ)
_cache_dtype = values.choice(["auto", "fp8", *CACHE_DTYPES], int8_per_token_head="int8")

# A part of the name of a format that other engines have, what it is, and the nearest one here.
_FOREIGN = (
    ("fp8_inc", "is for Intel Gaudi", "fp8"),
    ("fnuz", "is for AMD MI300, where fp8 stands for it", "fp8"),
    ("_ds_mla", "is a layout for DeepSeek's latent attention", "fp8"),
    ("nvfp4", "is a 4-bit format for NVIDIA Blackwell", "int8"),
    ("turboquant", "is a codebook format of vLLM's", "int8"),
    ("ultraquant", "is a low-bit format of vLLM's", "int8"),
    ("int4", "is a 4-bit format that Octavo does not have", "int8"),
    ("fp8_per_token_head", "is a scaled FP8 format that Octavo does not have", "int8"),
)


def parse_cache_dtype(value: Any) -> str:
    word = str(value).strip().lower().replace("-", "_")
    for part, purpose, nearest in _FOREIGN:
        if part in word:
            raise ValueError(f"{word!r} {purpose}; the nearest format here is {nearest}")
    return str(_cache_dtype(value))
