"""Gives sequences the blocks of every cache group, from one pool."""

from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, MutableSequence

from octavo.kv_cache.block_pool import BlockPool
from octavo.spec.batch import NULL_BLOCK
from octavo.spec.cache import CacheGroup
from octavo.spec.plan import Plan

# A sequence's block table for each group. All are of one length, and a block that has left a
# window becomes the null block, so that positions keep their entries. They are arrays of int32,
# which a step copies without looking at each entry.
Tables = list[MutableSequence[int]]
ELSEWHERE = -1  # in the place of a block that only a tier has


class KVCacheManager:
    def __init__(self, plan: Plan) -> None:
        self.pool = BlockPool(plan.blocks)
        self.has_windows = any(group.window for group in plan.groups)
        self._has_full = not all(group.window for group in plan.groups)
        self._groups, self._size = plan.groups, plan.block_size
        self._chunk = plan.max_num_batched_tokens
        # Groups hold other layers, so each knows a block by a hash of its own.
        self._suffixes = [bytes(index) for index in range(len(plan.groups))]

    def find_prefix(
        self, hashes: Iterable[bytes], elsewhere: Callable[[bytes], bool] | None = None
    ) -> tuple[Tables, int]:
        """The longest prefix that every group can serve: a window needs only its end. Also how
        many blocks the groups without a window have."""
        found: list[list[int]] = [[] for _ in self._groups]
        for block_hash in hashes:
            for group, table, suffix in zip(self._groups, found, self._suffixes, strict=True):
                table.append(self.pool.lookup(block_hash + suffix))
                if table[-1] == NULL_BLOCK and elsewhere and elsewhere(block_hash + suffix):
                    table[-1] = ELSEWHERE
                if table[-1] == NULL_BLOCK and group.window is None:
                    return self._longest(found, len(table) - 1), len(table) - 1
        return self._longest(found, len(found[0])), len(found[0])

    def missing(self, tables: Tables, hash_of: Callable[[int], bytes]) -> list[bytes]:
        """The hashes of the blocks that are elsewhere, by position."""
        return [
            hash_of(at) + suffix
            for at, entry in enumerate(zip(*tables, strict=True))
            for block, suffix in zip(entry, self._suffixes, strict=True)
            if block == ELSEWHERE
        ]

    def blocks_to_finish(self, tables: Tables, tokens: int) -> int:
        """The most that a sequence holds beyond these blocks, on its way to so many tokens."""
        rest = -(-tokens // self._size) - len(tables[0])
        return sum(
            min(rest, group.blocks(tokens, self._chunk, self._size) - len(held([table])))
            for group, table in zip(self._groups, tables, strict=True)
        )

    def room(self, tables: Tables) -> int:
        """The tokens that a sequence could reach with the blocks that are free."""
        return (len(tables[0]) + self.pool.free // len(tables)) * self._size

    def grow(self, tables: Tables, tokens: int) -> None:
        for table in tables:
            while len(table) * self._size < tokens:
                table.append(self.pool.allocate())

    def shrink(self, tables: Tables, tokens: int) -> None:
        """Gives back the blocks that only a draft's rejected tokens reached."""
        for table in tables:
            while (len(table) - 1) * self._size >= tokens:
                self.pool.release([table.pop()], keep=False)

    def publish(self, tables: Tables, index: int, block_hash: bytes) -> None:
        """Lets others hit a full block."""
        for table, suffix in zip(tables, self._suffixes, strict=True):
            if table[index] != NULL_BLOCK:
                self.pool.publish(table[index], block_hash + suffix)

    def trim(
        self, tables: Tables, position: int, keep: bool, branch_points: Collection[int]
    ) -> None:
        """Frees what no query reads from this position on. With `keep`, it can still be hit.

        Later prompts are likely to branch off at the entries `branch_points`. Blocks away from
        those are evicted first, or they would push whole prefixes out of the other groups.
        """
        for group, table in zip(self._groups, tables, strict=True):
            start = stop = group.first_block(position, self._size)
            pinned, minor = group.pinned(self._size), self._has_full or group.fine
            while start > pinned and table[start - 1] != NULL_BLOCK:
                start -= 1
            for at in range(start, stop):
                # A chat's next turn may differ in the last tokens, hence a block's margin.
                reach = (
                    group.first_block((each - 1) * self._size, self._size) <= at <= each
                    for each in branch_points
                )
                self.pool.release([table[at]], keep, unlikely=minor and not any(reach))
                table[at] = NULL_BLOCK

    def free(self, tables: Tables, keep: bool) -> None:
        self.pool.release(from_end(tables), keep)

    def check_integrity(self, sequences: Iterable[tuple[Tables, int]]) -> None:
        """Takes the tables and the computed tokens of all that run. Raises if anything is amiss."""
        users: Counter[int] = Counter()
        owners: dict[int, tuple[int, int]] = {}
        for tables, position in sequences:
            users.update(held(tables))
            for index, (group, table) in enumerate(zip(self._groups, tables, strict=True)):
                first = group.first_block(position, self._size)
                read = [*table[: group.pinned(self._size)], *table[first:]]
                if len(table) != -(-position // self._size) or NULL_BLOCK in read:
                    raise RuntimeError(f"group {index} lacks a block that is still read")
                for at, block in enumerate(table):
                    if block != NULL_BLOCK and owners.setdefault(block, (index, at)) != (index, at):
                        raise RuntimeError(f"block {block} is in two groups or positions")
        self.pool.check_integrity(users)

    def _longest(self, found: list[list[int]], count: int) -> Tables:
        """Moves back to the first block that a window lacks, until no window lacks one."""

        def first(group: CacheGroup) -> int:
            return group.first_block(count * self._size, self._size)

        pairs = list(zip(self._groups, found, strict=True))
        for group, table in pairs:
            if NULL_BLOCK in table[: min(group.pinned(self._size), count)]:
                count = table.index(NULL_BLOCK)
        while gaps := [
            table.index(NULL_BLOCK, first(group))
            for group, table in pairs
            if group.window and NULL_BLOCK in table[first(group) : count]
        ]:
            count = min(gaps)
        for group, table in pairs:
            left = range(group.pinned(self._size), first(group))
            table[left.start : left.stop] = [NULL_BLOCK] * len(left)
        return [array("i", table[:count]) for table in found]


def from_end(tables: Tables) -> list[int]:
    """So that a prefix is evicted from there, and in all groups alike."""
    blocks = (block for entry in zip(*tables, strict=True) for block in entry)
    return [block for block in blocks if block not in (NULL_BLOCK, ELSEWHERE)][::-1]


def held(tables: Tables) -> list[int]:
    return [block for table in tables for block in table if block != NULL_BLOCK]
