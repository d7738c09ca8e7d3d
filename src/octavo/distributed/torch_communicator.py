"""Collectives by `torch.distributed`: NCCL or RCCL among GPUs, and gloo between CPU hosts."""

import fcntl
import os
import socket
import struct
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from octavo.distributed.channel import ControlChannel
from octavo.spec.plan import Plan

_PATIENCE = timedelta(days=1)  # the engine watches the ranks, and tells a long step from a hang
_SIOCGIFADDR = 0x8915
_all_gather = getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor


class _Store(distributed.Store):  # type: ignore[misc]
    """In place of torch's own store, whose port anyone could write to."""

    def __init__(self, channel: ControlChannel) -> None:
        super().__init__()
        self._channel = channel

    def set(self, key: str, value: bytes | str) -> None:
        self._channel.post(key, value.encode() if isinstance(value, str) else bytes(value))

    def get(self, key: str) -> bytes:
        return self._channel.read(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._channel.read(key)

    def check(self, keys: list[str]) -> bool:
        return all(key in self._channel.store for key in keys)

    def clone(self) -> "_Store":
        return self


class TorchCommunicator:
    """`gpu` is None for arrays in the host's memory, NumPy's among them."""

    def __init__(self, channel: ControlChannel, plan: Plan, index: int, gpu: int | None) -> None:
        if interface := _interface(channel.address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        if gpu is not None:
            torch.cuda.set_device(gpu)
        self._device = "cpu" if gpu is None else f"cuda:{gpu}"
        self._index, self._width = index, plan.tensor_parallel
        self._store = _Store(channel)  # torch holds only its C++ half
        distributed.init_process_group(
            "gloo" if gpu is None else "nccl",
            store=self._store,
            rank=index,
            world_size=plan.ranks,
            timeout=_PATIENCE,
        )
        self._group = None
        if self._width > 1 and plan.pipeline_parallel > 1 and not plan.device.is_host:
            for first in range(0, plan.ranks, self._width):  # all ranks must make every group
                members = list(range(first, first + self._width))
                group = distributed.new_group(members, timeout=_PATIENCE)
                self._group = group if index in members else self._group

    def array(self, values: Any) -> Any:
        return torch.as_tensor(values, device=self._device)

    def reduce(self, x: Any) -> None:
        distributed.all_reduce(x, group=self._group)

    def gather(self, x: Any, out: Any) -> None:
        _all_gather(out.view(-1), x.view(-1), group=self._group)

    def send(self, x: Any) -> None:
        distributed.send(torch.as_tensor(x), self._index + self._width)

    def receive(self, x: Any) -> None:
        distributed.recv(torch.as_tensor(x), self._index - self._width)


def _interface(address: str) -> str | None:
    """The one by which this rank reaches the engine. Left alone, gloo goes by the host's name,
    which often stands for a loopback address."""
    if address in ("127.0.0.1", "::1"):
        return "lo"
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no IPv4 address
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return None
