"""Number formats. This is the only place that knows their names."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from octavo.spec import values

if TYPE_CHECKING:
    from octavo.spec.layers import LayerSpec

GROUP = 32  # values that share a scale in a 4-bit cache; a head's last group takes the rest too
INT4_DIVISORS = (6.9, 7.2, 7.5, 7.8, 8.1, 8.4, 8.7, 9.0)  # the stretches that its search tries
# Beside a 4-bit cache, a query reads these tokens at 8 bits: the first ones, and the latest, which
# are its own group of positions and the groups before it.
FIRST_TOKENS, LATEST_TOKENS, LATEST_GROUP = 16, 64, 16
CENTRED_TOKENS = 64  # aligned positions whose keys share a centre
_BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int4": 4, "fp4_e2m1": 4}


class Encoding(Enum):
    """How one number is stored. `backends/reference/cache.py` defines each for a cache."""

    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    E4M3 = "fp8_e4m3"
    E4M3FNUZ = "fp8_e4m3fnuz"  # AMD MI300's: `fp8` stands for it there, and no flag names it
    E5M2 = "fp8_e5m2"
    SCALED_E4M3 = "fp8_per_token_head"
    INT8 = "int8"
    INT4 = "int4"
    E2M1 = "fp4_e2m1"  # for weights alone

    @property
    def bits(self) -> int:
        return _BITS.get(self.value, 8)

    @property
    def scaled(self) -> bool:
        """Whether each token's head vector comes with bfloat16 scales."""
        return self in (Encoding.SCALED_E4M3, Encoding.INT8, Encoding.INT4)

    @property
    def static(self) -> bool:
        """Whether a checkpoint's scales apply."""
        return self.bits == 8 and not self.scaled

    @property
    def rotated(self) -> bool:
        """Whether a head vector is stored after a Hadamard transform, which spreads outliers."""
        return self in (Encoding.INT8, Encoding.INT4)

    def groups(self, size: int) -> int:
        """How many scales a head vector has."""
        return max(size // GROUP, 1) if self is Encoding.INT4 else int(self.scaled)

    def vector_bytes(self, size: int) -> int:
        """Bytes for one head vector, with its scales."""
        return -(-size * self.bits // 8) + 2 * self.groups(size)


class LayerFormat(NamedTuple):
    k: Encoding
    v: Encoding

    def sides(self, spec: "LayerSpec") -> list[tuple[Encoding, int]]:
        """Each with the size of its head vectors."""
        return list(zip(self, spec.sizes, strict=True))

    @property
    def fine(self) -> "LayerFormat | None":
        """That of its copy of the first and the latest tokens, if it has one."""
        sides = (Encoding.INT8 if each is Encoding.INT4 else each for each in self)
        return LayerFormat(*sides) if Encoding.INT4 in self else None

    def head_bytes(self, spec: "LayerSpec") -> int:
        return sum(each.vector_bytes(size) for each, size in self.sides(spec))

    def __str__(self) -> str:
        """As `--kv-cache-dtype` takes it."""
        return self.k.value if self.k is self.v else f"k={self.k.value},v={self.v.value}"


class LayerScales(NamedTuple):
    """For each KV head, what its values are divided by before they are stored."""

    k: tuple[float, ...]
    v: tuple[float, ...]


class KeyStatistics(NamedTuple):
    """How a layer's keys are centred and balanced before a Hadamard transform.

    A key's centre is `mean` after RoPE, without its scale, at the first of the key's group of
    `CENTRED_TOKENS` positions. What is stored is (key - centre) * balance. So a score is the dot
    product of query / balance with that, plus the query's with the centre.
    """

    mean: bytes  # float32 [KV head, channel]
    balance: bytes  # the same. It is above 0, and equal within each of RoPE's pairs.


def layer_of(part: int) -> int:
    """For a key of `KVFormat.parts`."""
    return max(part, ~part)


@dataclass(frozen=True)
class KVFormat:
    """The encodings of keys and values, layer by layer."""

    layers: tuple[LayerFormat, ...]

    @classmethod
    def uniform(cls, encoding: Encoding, layers: int) -> "KVFormat":
        return cls((LayerFormat(encoding, encoding),) * layers)

    def parts(self, layers: Iterable[int]) -> dict[int, LayerFormat]:
        """What the cache holds of these layers. The 8-bit copy of layer i goes by ~i."""
        own = {layer: self.layers[layer] for layer in layers}
        return own | {~layer: fine for layer, each in own.items() if (fine := each.fine)}

    def bits(self, specs: Mapping[int, "LayerSpec"]) -> float:
        """For a value on average, with the scales. The 8-bit copies do not grow with a sequence,
        and so count only in `Plan.kv_bits`."""
        stored = sum(s.kv_heads * self.layers[i].head_bytes(s) for i, s in specs.items())
        return 8 * stored / sum(spec.kv_heads * sum(spec.sizes) for spec in specs.values())

    def __str__(self) -> str:
        """The commonest format, and where the others are."""
        places: dict[LayerFormat, list[int]] = {}
        for index, layer in enumerate(self.layers):
            places.setdefault(layer, []).append(index)
        usual, *others = sorted(places, key=lambda each: -len(places[each]))
        exceptions = " and ".join(f"{each} in {name_layers(places[each])}" for each in others)
        return f"{usual} except {exceptions}" if others else str(usual)


def name_layers(indices: Iterable[int]) -> str:
    """Such as `layer 3` or `layers 0-2,7`."""
    ordered = sorted(indices)
    runs = ([i for _, i in run] for _, run in groupby(enumerate(ordered), lambda p: p[1] - p[0]))
    spans = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"layer{'s' * (len(ordered) > 1)} {spans}"


parse_dtype = values.choice(
    ["auto", "bfloat16", "float16", "float32"], half="float16", float="float32"
)

CACHE_DTYPES = tuple(e.value for e in Encoding if e not in (Encoding.E4M3FNUZ, Encoding.E2M1))
_cache_dtype = values.choice(
    ["auto", "fp8", *CACHE_DTYPES], int8_per_token_head="int8", int4_per_token_head="int4"
)

# A part of the name of a format that other engines have, what it is, and the nearest one here.
_FOREIGN = (
    ("fp8_inc", "is for Intel Gaudi", "fp8"),
    ("fnuz", "is for AMD MI300, where fp8 stands for it", "fp8"),
    ("_ds_mla", "is a layout for DeepSeek's latent attention", "fp8"),
    ("nvfp4", "is a 4-bit format for NVIDIA Blackwell", "int4"),
    ("turboquant", "is a codebook format of vLLM's", "int4"),
    ("ultraquant", "is a low-bit format of vLLM's", "int4"),
)


def parse_cache_dtype(value: Any) -> str:
    """One name, or `k=NAME,v=NAME`. A side that is left out is `auto`."""
    word = str(value).strip().lower().replace("-", "_")
    if "=" not in word:
        return _one_name(word)
    pairs = [each.partition("=") for each in word.split(",")]
    sides = {side.strip(): name for side, _, name in pairs}
    if len(sides) < len(pairs) or not sides.keys() <= {"k", "v"}:
        raise ValueError("takes one format, or one each for K and V, as in k=int8,v=int4")
    k, v = (_one_name(sides.get(side, "auto").strip()) for side in "kv")
    return k if k == v else f"k={k},v={v}"


def cache_sides(name: str) -> tuple[str, str]:
    """The names for K and for V in a result of `parse_cache_dtype`."""
    k, _, v = name.removeprefix("k=").partition(",v=")
    return k, v or k


def parse_skip_layers(value: Any) -> tuple[int | str, ...]:
    words = value if isinstance(value, list | tuple) else [value]
    words = " ".join(map(str, words)).lower().replace(",", " ").replace("-w", "_w").split()
    if not all(word.isdecimal() or word == "sliding_window" for word in words):
        raise ValueError("takes layer numbers from 0, or sliding_window")
    return tuple(int(word) if word.isdecimal() else word for word in words)


def _one_name(word: str) -> str:
    for part, purpose, nearest in _FOREIGN:
        if part in word:
            raise ValueError(f"{word!r} {purpose}; the nearest format here is {nearest}")
    return str(_cache_dtype(word))
