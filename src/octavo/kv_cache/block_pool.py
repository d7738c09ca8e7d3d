"""The cache's blocks: who uses them, and which prefixes they still hold."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable, Mapping

from octavo.spec.batch import NULL_BLOCK


def hash_block(parent: bytes, tokens: list[int]) -> bytes:
    """Hashes a block's tokens and all before them. Nobody can find a collision in SHA-256."""
    return hashlib.sha256(parent + array("i", tokens).tobytes()).digest()


class BlockPool:
    """A block is in use, cached (unused, but with a hash that can be hit), or empty."""

    def __init__(self, blocks: int) -> None:
        self.blocks = blocks
        # Before a block is used again, with whether it was likely to be hit.
        self.on_evict: Callable[[bytes, int, bool], None] | None = None
        self.on_use: Callable[[bytes], None] | None = None  # of one that may well be hit
        self._users: dict[int, int] = {}
        self._cached: OrderedDict[int, bool] = OrderedDict()  # if likely; the longest unused first
        self._empty: list[int] = []
        self._untouched = NULL_BLOCK + 1  # this one and those after it have never been used
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def free(self) -> int:
        return self.blocks - self.used

    def allocate(self) -> int:
        """Takes a free block. Touched memory is reused first, and cached prefixes go last."""
        if self._empty:
            block = self._empty.pop()
        elif self._untouched <= self.blocks:
            block = self._untouched
            self._untouched += 1
        else:
            block, likely = self._cached.popitem(last=False)
            del self._by_hash[block_hash := self._hashes.pop(block)]
            if self.on_evict:
                self.on_evict(block_hash, block, likely)
        self._users[block] = 1
        return block

    def lookup(self, block_hash: bytes) -> int:
        """The null block if none has the hash."""
        return self._by_hash.get(block_hash, NULL_BLOCK)

    def count_unused(self, blocks: list[int]) -> int:
        return sum(block not in self._users for block in blocks)

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            self._cached.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1

    def publish(self, block: int, block_hash: bytes) -> None:
        """Lets others hit a full block, unless an equal one is in use. One that is only cached
        gives way, or it would be evicted from the middle of the newer prefix."""
        if (equal := self.lookup(block_hash)) in self._cached:
            del self._cached[equal], self._by_hash[self._hashes.pop(equal)]
            self._empty.append(equal)
        if block_hash not in self._by_hash:
            self._by_hash[block_hash] = block
            self._hashes[block] = block_hash

    def release(self, blocks: list[int], keep: bool, unlikely: bool = False) -> None:
        """With `keep`, those that are published stay cached, and are evicted in this order.
        Those that are `unlikely` to be hit go before all others."""
        if keep and not unlikely:
            self.announce(blocks)
        for block in blocks:
            self._users[block] -= 1
            if self._users[block]:
                continue
            del self._users[block]
            if keep and block in self._hashes:
                self._cached[block] = not unlikely
                self._cached.move_to_end(block, last=not unlikely)
                continue
            if block in self._hashes:
                del self._by_hash[self._hashes.pop(block)]
            self._empty.append(block)

    def announce(self, blocks: list[int]) -> None:
        """Tells `on_use` of those that are published."""
        if self.on_use:
            for block in filter(self._hashes.__contains__, blocks):
                self.on_use(self._hashes[block])

    def renew(self, blocks: list[int]) -> None:
        """Those that are cached are evicted last, in this order."""
        for block in filter(self._cached.__contains__, blocks):
            self._cached.move_to_end(block)

    def forget(self) -> None:
        """Drops every hash, so that nothing computed so far is hit again."""
        self._empty += self._cached
        self._cached.clear()
        self._by_hash.clear()
        self._hashes.clear()

    def check_integrity(self, users: Mapping[int, int]) -> None:
        """Takes how many block tables hold each block."""
        touched = sorted([*self._users, *self._cached, *self._empty])
        problems = {
            "a count of users is wrong": self._users != users,
            "a block is lost, or in two states": touched != list(range(1, self._untouched)),
            "the hashes disagree": self._by_hash != {h: b for b, h in self._hashes.items()},
            "a cached block has no hash": not self._cached.keys() <= self._hashes.keys(),
            "an empty block has a hash": not self._hashes.keys().isdisjoint(self._empty),
        }
        if found := [problem for problem, holds in problems.items() if holds]:
            raise RuntimeError(found[0])
