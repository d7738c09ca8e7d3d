"""Cache groups: layers that share a block table, or a slot for their recurrent states."""

from typing import NamedTuple

from octavo.spec.formats import FIRST_TOKENS, Encoding

LEAST_SLOTS = 2  # a sequence's own, and the snapshot that it starts from


class StateGroup(NamedTuple):
    """The recurrent layers. A slot holds their states: a running sequence's, or a snapshot."""

    layers: tuple[int, ...]
    dtype: Encoding  # of a recurrence's matrices; a convolution's inputs stay float32
    slots: int
    slot_bytes: int

    @property
    def sequences(self) -> int:
        """That may run. The other slots are for snapshots, which matter most under load."""
        return self.slots - max(self.slots // 4, 1)


class CacheGroup(NamedTuple):
    """Layers with attention. All such groups take their blocks from one pool."""

    window: int | None  # a sequence gives back the blocks that have left it
    layers: tuple[int, ...]  # or their 8-bit copies, as in `KVFormat.parts`
    scratch: bool = False  # an encoder's: each layer writes over the one before

    @property
    def fine(self) -> bool:
        """Whether it holds 8-bit copies."""
        return bool(self.layers) and self.layers[0] < 0

    def pinned(self, block_size: int) -> int:
        """How many of a table's first entries stay, wherever the window is."""
        return -(-FIRST_TOKENS // block_size) * self.fine

    def first_block(self, position: int, block_size: int) -> int:
        """The first entry of a block table that a query here reads, beside the pinned ones."""
        return max(position - self.window + 1, 0) // block_size if self.window else 0

    def blocks(self, length: int, chunk: int, block_size: int) -> int:
        """The most that a sequence holds on its way to `length`, `chunk` tokens at a time."""
        whole = -(-length // block_size)
        if self.window is None:
            return whole
        return min(whole, -(-(self.window + chunk - 2) // block_size) + 1 + self.pinned(block_size))


def held_tokens(
    groups: tuple[CacheGroup, ...], blocks: int, length: int, chunk: int, block_size: int
) -> int:
    """What a cache holds as sequences of `length`. One step's chunks are shared among them all."""
    if not any(group.window for group in groups):
        return blocks // len(groups) * block_size
    peak, steady = (sum(g.blocks(length, n, block_size) for g in groups) for n in (chunk, 1))
    return max(blocks - peak + steady, 0) * length // steady
