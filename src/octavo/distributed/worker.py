"""A rank's worker process: it loads its share, then does what the engine says."""

import hashlib
import json
import logging
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from octavo.checkpoint.source import Source
from octavo.console import log, tick
from octavo.distributed import cores, gpu_variables, local, messages
from octavo.distributed.arrays import pack, unpack
from octavo.distributed.channel import CommunicatorError, ControlChannel
from octavo.distributed.fingerprint import Fingerprint
from octavo.distributed.messages import Answer, Hello, Load, Phase, Placement
from octavo.spec.adapters import Factors
from octavo.spec.batch import Backend, Encoded, SamplerOutput
from octavo.spec.devices import Device
from octavo.spec.errors import OctavoError, first_line
from octavo.spec.rank import Rank

_JOIN_SECONDS = 120
_GPU_STEP_SECONDS = 60
_GRACE_SECONDS = 3  # for the engine to notice the rank that broke a link


def config_digest(source: Source) -> bytes:
    return hashlib.sha256(json.dumps(source.config()).encode()).digest()


class Worker:
    def __init__(self, channel: ControlChannel, index: int, load: Load) -> None:
        self._channel, self._index = channel, index
        self._patience: float | None = None  # once the engine is ready
        self._held: dict[int, Callable[[], list[SamplerOutput] | Encoded]] = {}
        placement, model = load.placements[index], load.model
        self._device = device = replace(load.plan.device, threads=placement.threads)
        self._on_gpu = not (device.is_host or load.plan.interpret)
        channel.activity.on_cpu = not self._on_gpu
        _take(placement, device)
        source = Source(model.name, model.revision, model.download_dir, model.token)
        if config_digest(source) != model.config_digest:
            raise OctavoError(f"its {model.name} has another config.json. Copy the model again.")
        self._plan = plan = replace(load.plan, device=device)
        self._fingerprint = Fingerprint(source, model.dummy)
        self._rank = Rank.of(plan, index, self._join(load, index), placement.gpu)
        self._speaks = self._rank.last and not self._rank.tensor
        self.backend: Backend = local.load(plan, self._rank, source, model.dummy, self._progress)

    def execute(self, command: messages.Command) -> None:
        backend, phase = self.backend, self._channel.activity.phase
        value: Any = None
        match command:
            case messages.Execute(ticket, batch, hold, encodes):
                with self._stepping():
                    self._held[ticket] = backend.encode(batch) if encodes else backend.submit(batch)
                    # The engine has given up on any but the last two.
                    self._collect(list(self._held)[:-2] if hold else list(self._held))
                return
            case messages.Collect(ticket):
                with self._stepping():
                    self._collect([each for each in self._held if each <= ticket])
                return
            case messages.LoadAdapter(_, slot, factors):
                arrays = {site: Factors(unpack(a), unpack(b)) for site, (a, b) in factors.items()}
                backend.load_adapter(slot, arrays)
                return
            case messages.WriteCache(_, blocks, slots):
                own = ({at: x[self._index] for at, x in each.items()} for each in (blocks, slots))
                backend.write_cache(*own)
                return
            case messages.ReadCache(_, blocks, slots):
                value = backend.read_cache(blocks, slots)()
            case messages.TakeFingerprint(_, known):
                value = self._fingerprint.take(self._plan, known)
            case messages.Measure():
                with phase(Phase.MEASURE):
                    value = backend.measure()
            case messages.Allocate(_, plan):
                with phase(Phase.ALLOCATE):
                    backend.allocate(replace(plan, device=self._device))
                value = backend.overlaps
            case messages.Report():
                with phase(Phase.REPORT):
                    value = backend.cache_report()
            case messages.Ready(_, patience):
                self._patience = patience
            case messages.Inspect(_, batch, heads):
                with phase(Phase.INSPECT):
                    logits, layers = backend.inspect(batch, heads)
                value = pack(logits) if self._speaks else None, list(map(pack, layers))
        self._channel.send(Answer(command.ticket, messages.encode(value)))

    def _collect(self, tickets: list[int]) -> None:
        for ticket in tickets:
            result: Any = self._held.pop(ticket)()
            if self._speaks:
                if isinstance(result, Encoded):
                    result = result.sampled, pack(result.hidden)
                self._channel.send(Answer(ticket, messages.encode(result)))

    def _stepping(self) -> AbstractContextManager[None]:
        if self._patience is None:
            return self._channel.activity.phase(Phase.WARM_UP)
        # A rank that waits for its GPU looks the same whether or not the GPU works.
        seconds = _GPU_STEP_SECONDS if self._on_gpu else self._patience
        problem = f"hangs: its step has made no progress for {seconds:g} s."
        return self._channel.within(seconds, problem, idle_only=not self._on_gpu)

    def _join(self, load: Load, index: int) -> Any:
        # NumPy counts its cores when it is imported.
        from octavo.distributed.communicator import RankCommunicator

        if load.plan.ranks == 1:
            return None
        problem = (
            f"could not reach the other ranks in {_JOIN_SECONDS} s. Open the ports between the "
            "nodes, or name an interface in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME."
        )
        with self._channel.within(_JOIN_SECONDS, problem):
            try:
                return RankCommunicator(self._channel, load, index)
            except (OSError, RuntimeError) as error:
                raise CommunicatorError(first_line(error)) from error

    @contextmanager
    def _progress(self, label: str, total: int) -> Iterator[Callable[[int], None]]:
        def advance(amount: int) -> None:
            tick()
            self._channel.activity.loaded += amount / total

        yield advance


def _take(placement: Placement, device: Device) -> None:
    """Before any weight is touched, so that its pages come from the cores' own NUMA node."""
    if placement.cores:
        os.sched_setaffinity(0, placement.cores)
    os.environ.update(gpu_variables.for_rank(device, placement))
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # as planning counts them
    os.environ["OMP_NUM_THREADS"] = str(placement.threads)


def serve(channel: ControlChannel, index: int, gpus: tuple[str, ...] = ()) -> NoReturn:
    os.dup2(2, 1)  # what a library prints is no result
    if index:
        log.setLevel(logging.ERROR)  # all would say the same
    with channel.activity.phase(Phase.GREET):
        boot = Path("/proc/sys/kernel/random/boot_id")
        machine = boot.read_text() if boot.exists() else socket.gethostname()
        channel.send(Hello(os.getpid(), machine, cores.usable(), gpus, cores.siblings()))
    worker = None
    try:
        while True:
            command = channel.next_command()
            if isinstance(command, Load):
                with channel.activity.phase(Phase.LOAD):
                    worker = Worker(channel, index, command)
                channel.send(Answer(command.ticket, messages.encode(worker.backend.description)))
            elif worker:
                worker.execute(command)
    except OctavoError as error:
        channel.fail(f"{'failed' if worker else 'cannot start'}: {error}")
    except CommunicatorError as error:
        time.sleep(_GRACE_SECONDS)
        channel.fail(f"has no link to another rank: {error}.")
    except Exception as error:
        traceback.print_exc()
        channel.fail(f"failed: {type(error).__name__}: {first_line(error)}.")


if __name__ == "__main__":
    # A service manager signals every process, and a server needs its ranks while it drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    file, own, parent = map(int, sys.argv[1:])
    serve(ControlChannel(socket.socket(fileno=file), parent), own)
