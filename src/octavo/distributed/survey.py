"""Asks the nodes that a cluster's ranks would get for their devices, before there is a plan."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from msgspec import MsgspecError, msgpack

from octavo.distributed import messages, ray_session, reservation
from octavo.spec.devices import Device
from octavo.spec.errors import OctavoError, RankError, first_line


class Site(NamedTuple):
    """Where a stage would run."""

    node: str
    host: str
    device: Device


def survey(probe: Callable[[], Device], width: int, stages: int, gpus: bool | None) -> list[Site]:
    """`probe` sees only its stage's GPUs. With `gpus` None, they are taken if Ray has any."""
    with ray_session.session(None), ExitStack() as held:
        import ray

        on_gpus = any(reservation.gpu_counts()) if gpus is None else gpus
        room = reservation.reserve(held, width, stages, on_gpus)
        task = ray.remote(
            num_cpus=reservation.RANK_CPU, num_gpus=width * on_gpus, max_calls=1, max_retries=0
        )(_answer)
        runs = [
            task.options(scheduling_strategy=room.strategy(stage)).remote(probe)
            for stage in range(stages)
        ]
        deadline, sites = time.monotonic() + reservation.JOIN_SECONDS, []
        for stage, (run, node) in enumerate(zip(runs, room.nodes, strict=True)):
            host, data = node["NodeManagerAddress"], None
            name = f"rank {stage * width} (on {host})"
            while data is None:
                data = reservation.poll(run, name, deadline, 1)
            sites.append(Site(node["NodeID"], host, _device(name, data)))
        return sites


def _answer(probe: Callable[[], Device]) -> bytes:
    try:
        return messages.encode(probe())
    except OctavoError as error:
        return messages.encode(str(error))


def _device(name: str, data: bytes) -> Device:
    try:
        answer = msgpack.decode(data, type=Device | str)
    except MsgspecError as error:
        answer = f"its answer is not understood ({first_line(error)}). Install the same Octavo."
    if isinstance(answer, str):
        raise RankError(f"{name} cannot start: {answer}")
    return answer
