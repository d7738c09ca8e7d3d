"""Joins a rank to the others, and tries each link."""

import importlib.util
import secrets
import socket
from collections.abc import Callable
from typing import Any

import numpy as np

from octavo.distributed import rendezvous
from octavo.distributed.channel import CommunicatorError, ControlChannel
from octavo.distributed.host_transports import SharedMemory, Sockets
from octavo.distributed.messages import Load
from octavo.spec.errors import OctavoError, first_line


class RankCommunicator:
    """Tells the control channel while it waits for others, which is no fault of this rank's."""

    def __init__(self, channel: ControlChannel, load: Load, index: int) -> None:
        plan, placement = load.plan, load.placements[index]
        self._channel = channel
        self._index, self._width, self._ranks = index, plan.tensor_parallel, plan.ranks
        self._group: Any = None
        self._stages: Any = None
        array: Callable[[Any], Any] = np.asarray
        apart = len(set(load.nodes)) > 1
        if apart or not plan.device.is_host:
            if importlib.util.find_spec("torch") is None:
                extra = "distributed" if plan.device.is_host else "gpu"
                raise OctavoError(
                    f"its communicator needs PyTorch. Run: pip install 'octavo[{extra}]'"
                )
            from octavo.distributed.torch_communicator import TorchCommunicator

            gpu = None if plan.device.is_host or plan.interpret else placement.gpu
            self._group = self._stages = TorchCommunicator(channel, plan, index, gpu)
            array = np.asarray if plan.device.is_host else self._group.array
        if plan.device.is_host:
            self._join_on_host(load.key, bool(placement.cores), with_stages=not apart)
        self._try(array)

    def reduce(self, x: Any) -> None:
        if self._width > 1:
            self._use(self._group.reduce, x)

    def gather(self, x: Any, out: Any) -> None:
        if self._width > 1:
            self._use(self._group.gather, x, out)
        else:
            out[0] = x

    def send(self, x: Any) -> None:
        self._use(self._stages.send, x)

    def receive(self, x: Any) -> None:
        self._use(self._stages.receive, x)

    def _use(self, call: Callable[..., None], *arrays: Any) -> None:
        self._channel.activity.waiting = True
        try:
            call(*arrays)
        except (OSError, RuntimeError) as error:
            raise CommunicatorError(first_line(error)) from error
        finally:
            self._channel.activity.waiting = False

    def _join_on_host(self, key: bytes, spin: bool, with_stages: bool) -> None:
        index, width = self._index, self._width
        first = index - index % width
        group = [each for each in range(first, first + width) if each != index]
        stages = {"last": index - width, "next": index + width} if with_stages else {}
        stages = {side: each for side, each in stages.items() if 0 <= each < self._ranks}
        peers = self._connect(key, [*group, *stages.values()])
        if group:
            self._group = SharedMemory(index - first, [peers[each] for each in group], spin)
        if stages:
            self._stages = Sockets({side: peers[each] for side, each in stages.items()})

    def _connect(self, key: bytes, others: list[int]) -> dict[int, socket.socket]:
        """Each rank calls those before it."""
        address = f"\0octavo-{secrets.token_hex(16)}".encode()  # with no file to leave behind
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        self._channel.post(f"rendezvous {self._index}", address)
        peers = {each: socket.socket(socket.AF_UNIX) for each in others if each < self._index}
        for each, peer in peers.items():
            peer.connect(self._channel.read(f"rendezvous {each}"))
            rendezvous.greet(peer, key, self._index)
        return peers | rendezvous.accept_ranks(listener, key, set(others) - peers.keys())

    def _try(self, array: Callable[[Any], Any]) -> None:
        """Every rank offers its number, so a link to the wrong one shows too."""
        index, width = self._index, self._width
        group = range(index - index % width, index - index % width + width)
        x, out = array(np.full((1, 1), index, "f4")), array(np.zeros((width, 1, 1), "f4"))
        self.gather(x, out)
        sound = out.reshape(-1).tolist() == list(group)
        if index >= width:
            self.receive(out[0])
            sound &= out[0].item() == index - width
        if index + width < self._ranks:
            self.send(x)
        self.reduce(x)
        if not sound or x.item() != sum(group):
            raise CommunicatorError("it gave wrong values")
