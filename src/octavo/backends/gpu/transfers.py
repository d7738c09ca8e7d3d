"""Copies blocks and recurrent slots to the host and back, in their turn among the steps."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch

from octavo.backends.arrays import ragged
from octavo.backends.gpu import layout
from octavo.backends.gpu.runtime import Runtime
from octavo.spec.weights import Tensor


class Transfers:
    """A block may lie in several regions of the memory. Seen as rows of a size that divides all its
    pieces, any blocks are one gather."""

    def __init__(
        self, runtime: Runtime, memory: Tensor, regions: list[Tensor], states: Iterable[Tensor]
    ) -> None:
        """The regions are [block, ...] in the memory, and the states [slot, ...]."""
        self._runtime = runtime
        self._states = [each.flatten(1).view(torch.uint8) for each in states if each.numel()]
        widths = np.array([each[0].nbytes for each in regions], np.int64)
        starts = np.array([each.storage_offset() * each.itemsize for each in regions], np.int64)
        unit = math.gcd(*widths) or 8
        self._rows = memory.view(torch.int64).view(len(memory) // unit, unit // 8)
        region, row = ragged(widths // unit)
        places = starts[region] // unit + row, widths[region] // unit
        self._firsts, self._strides = (torch.tensor(x, device=runtime.device) for x in places)
        self._at_once = max(layout.COPY_BYTES // max(int(widths.sum()), 1), 1)

    def read(self, blocks: Sequence[int], slots: Sequence[int]) -> Callable[[], list[bytes]]:
        runtime, counts, waits = self._runtime, [], []
        for some, rows in self._batches(blocks):
            counts.append(len(some))
            waits.append(runtime.download_aside(self._rows.index_select(0, rows)))
        states = [runtime.download([each[slot] for each in self._states]) for slot in slots]

        def handle() -> list[bytes]:
            batches = (np.split(wait()[0], n) for wait, n in zip(waits, counts, strict=True))
            found = [block.tobytes() for batch in batches for block in batch]
            return found + [b"".join(each.data for each in wait()) for wait in states]

        return handle

    def write(self, blocks: Mapping[int, bytes], slots: Mapping[int, bytes]) -> None:
        for some, rows in self._batches(list(blocks)):
            there, _ = self._runtime.stage([np.frombuffer(blocks[b], np.uint8) for b in some], None)
            self._rows.index_copy_(0, rows, there.view(torch.int64).view(-1, self._rows.shape[1]))
        for slot, data in slots.items():
            rest = np.frombuffer(data, np.uint8)
            for each in self._states:
                self._runtime.put(rest[: each.shape[1]], each[slot])
                rest = rest[each.shape[1] :]

    def _batches(self, blocks: Sequence[int]) -> Iterator[tuple[Sequence[int], Tensor]]:
        """Some blocks at a time, with their rows."""
        for start in range(0, len(blocks), self._at_once):
            some = blocks[start : start + self._at_once]
            [there] = self._runtime.upload([np.array(some, np.int64)])
            yield some, (self._firsts + there[:, None] * self._strides).flatten()
