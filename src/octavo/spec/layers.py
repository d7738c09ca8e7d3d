"""The shapes of what a layer keeps: keys and values, a latent, or a recurrent state."""

import math
from typing import NamedTuple


class LayerSpec(NamedTuple):
    """A layer's attention.

    In latent attention, the one KV head's value is the latent, and its key has only the `rope_size`
    channels that have RoPE. A head has a query for each of the two, and their scores add up.
    """

    heads: int
    kv_heads: int
    head_size: int
    scale: float  # on q·k
    window: int | None = None  # the tokens that a query sees, with its own
    softcap: float | None = None  # on the scores
    rope_size: int = 0  # if it is latent
    # If not, a segment is a whole sequence, and a window reaches as far ahead as it does back.
    causal: bool = True

    @property
    def sizes(self) -> tuple[int, int]:
        """Of a key and of a value."""
        return self.rope_size or self.head_size, self.head_size

    @property
    def sections(self) -> tuple[int, ...]:
        """The widths of Q, K and V, and then of any queries for the latent."""
        key, value = self.sizes
        usual = self.heads * key, self.kv_heads * key, self.kv_heads * value
        return (*usual, self.heads * value) if self.rope_size else usual

    @property
    def width(self) -> int:
        """Of the result."""
        return self.heads * self.head_size

    @property
    def unit(self) -> int:
        """Divides every head's vector."""
        return math.gcd(*self.sizes)

    def shard(self, ranks: int) -> "LayerSpec":
        return self._replace(heads=self.heads // ranks, kv_heads=max(self.kv_heads // ranks, 1))


class RecurrenceSpec(NamedTuple):
    """Each head keeps a matrix of `value_size` by `key_size`. Neighbours share Q and K."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int

    @property
    def sections(self) -> tuple[int, int, int]:
        """The widths of Q, K and V."""
        keys = self.key_heads * self.key_size
        return keys, keys, self.heads * self.value_size

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.key_size, self.key_size, self.value_size

    def shard(self, ranks: int) -> "RecurrenceSpec":
        return self._replace(heads=self.heads // ranks, key_heads=max(self.key_heads // ranks, 1))


class StateSpec(NamedTuple):
    """What a recurrent layer keeps of a sequence."""

    history: int  # the last inputs of its convolution
    channels: int
    recurrence: RecurrenceSpec | None
