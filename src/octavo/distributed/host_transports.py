"""Transports among a node's CPU ranks: shared memory in a tensor group, sockets between stages."""

import mmap
import os
import select
import socket
import time
from collections.abc import Iterator

import numpy as np

_SLOT = 2**16  # values that a rank offers at a time: they stay in the processor's cache
_SPLIT_FROM = 2**13  # values, from which summing a share each is worth a second meeting
_SPIN_SECONDS = 0.002


class SharedMemory:
    """Ranks write to a slot each, meet, and read all slots. Sums go in the order of the ranks.

    They meet by sending each other a byte, which also orders their memory on any processor. Two
    sets of slots take turns, so nobody writes to one that another still reads.
    """

    def __init__(self, own: int, peers: list[socket.socket], spin: bool) -> None:
        self._own, self._ranks = own, len(peers) + 1
        self._spin_seconds = _SPIN_SECONDS * spin
        size = 2 * self._ranks * _SLOT * 4
        if own:
            _, [file], _, _ = socket.recv_fds(peers[0], 1, 1)
        else:
            file = os.memfd_create("octavo")  # it has no name that could outlive the ranks
            os.ftruncate(file, size)
            for peer in peers:
                socket.send_fds(peer, [b"."], [file])
        memory = np.frombuffer(mmap.mmap(file, size), np.float32)
        os.close(file)
        self._slots, self._spare = memory.reshape(2, self._ranks, _SLOT)
        self._peers = [(peer, select.poll()) for peer in peers]
        for peer, poller in self._peers:
            poller.register(peer, select.POLLIN)

    def reduce(self, x: np.ndarray) -> None:
        for _, part in _parts(x):
            slots = self._offer(part)
            if self._ranks == 2 or part.size < _SPLIT_FROM:
                _sum(slots, part)
                continue
            own = slice(*(part.size * i // self._ranks for i in (self._own, self._own + 1)))
            _sum(slots[:, own], self._slots[0, own])
            part[:] = self._meet()[0, : part.size]

    def gather(self, x: np.ndarray, out: np.ndarray) -> None:
        rows = np.asarray(out).reshape(self._ranks, -1)
        for start, part in _parts(x):
            rows[:, start : start + part.size] = self._offer(part)

    def _offer(self, part: np.ndarray) -> np.ndarray:
        self._slots[self._own, : part.size] = part
        return self._meet()[:, : part.size]

    def _meet(self) -> np.ndarray:
        """Returns the slots that all have now filled."""
        for peer, _ in self._peers:
            peer.send(b".")
        until = time.monotonic() + self._spin_seconds
        for peer, poller in self._peers:
            while time.monotonic() < until and not poller.poll(0):
                os.sched_yield()
            if not peer.recv(1):
                raise ConnectionError("a rank has left its tensor group")
        self._slots, self._spare = self._spare, self._slots
        return self._spare


class Sockets:
    def __init__(self, peers: dict[str, socket.socket]) -> None:
        self._peers = peers

    def send(self, x: np.ndarray) -> None:
        self._peers["next"].sendall(np.asarray(x).data)

    def receive(self, x: np.ndarray) -> None:
        rest = np.asarray(x).reshape(-1).data.cast("B")
        while rest:
            if not (count := self._peers["last"].recv_into(rest)):
                raise ConnectionError("the stage before has left")
            rest = rest[count:]


def _parts(x: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    flat = np.asarray(x).reshape(-1)
    for start in range(0, flat.size, _SLOT):
        yield start, flat[start : start + _SLOT]


def _sum(slots: np.ndarray, out: np.ndarray) -> None:
    np.add(slots[0], slots[1], out=out)
    for index in range(2, len(slots)):
        out += slots[index]
