"""Starts ranks as Ray actors. Ray places them and ends them, and has no part in a step."""

import os
import secrets
import socket
import time
from contextlib import ExitStack, suppress
from typing import Any

from octavo.distributed import placement, ray_session, rendezvous, reservation
from octavo.distributed.placement import Node
from octavo.distributed.reservation import JOIN_SECONDS, RANK_CPU, at_end
from octavo.spec.plan import Plan

_END_SECONDS = 15


class OctavoRank:
    def run(self, address: tuple[str, int], key: bytes, index: int, home: str | None) -> None:
        import ray

        if home:
            os.environ["HOME"] = home
        from octavo.distributed.channel import ControlChannel
        from octavo.distributed.worker import serve

        connection = socket.create_connection(address, JOIN_SECONDS / 4)
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        serve(
            ControlChannel(rendezvous.greet(connection, key, index)),
            index,
            tuple(map(str, ray.get_gpu_ids())),
        )


class Cluster:
    def __init__(self, plan: Plan) -> None:
        self.nodes: list[Node] = []
        self._plan = plan
        self._gpus = int(not (plan.device.is_host or plan.interpret))  # for each rank
        self._held = ExitStack()
        self._runs: list[Any] = []

    def start(self) -> list[socket.socket]:
        plan = self._plan
        local = self._held.enter_context(ray_session.session(plan))
        import ray

        room = reservation.reserve(
            self._held, plan.tensor_parallel, plan.pipeline_parallel, bool(self._gpus)
        )
        places = room.nodes
        for place in places:
            self.nodes += [_node(place, local)] * plan.tensor_parallel
        placement.check_memory(plan, self.nodes)
        host = ray.util.get_node_ip_address()
        if all(place["NodeManagerAddress"] == host for place in places):
            host = "127.0.0.1"
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self._held.enter_context(listener)
        address, key = listener.getsockname()[:2], secrets.token_bytes(rendezvous.KEY_BYTES)
        home = os.path.expanduser("~") if local else None
        actors = ray.remote(num_cpus=RANK_CPU, num_gpus=self._gpus)(OctavoRank)
        at_end(
            self._held,
            lambda: ray.wait(self._runs, num_returns=len(self._runs), timeout=_END_SECONDS),
        )
        for index in range(plan.ranks):
            strategy = room.strategy(index // plan.tensor_parallel)
            actor = actors.options(scheduling_strategy=strategy).remote()
            at_end(self._held, ray.kill, actor)
            self._runs.append(actor.run.remote(address, key, index, home))
        deadline = time.monotonic() + JOIN_SECONDS
        joined = rendezvous.accept_ranks(
            listener, key, range(plan.ranks), lambda m: self._check(m, deadline)
        )
        for connection in joined.values():
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return [joined[index] for index in range(plan.ranks)]

    def fate(self, index: int) -> str:
        return "has died or lost its connection; Ray's log says why"

    def end(self) -> None:
        with suppress(Exception):  # Ray may have ended first
            self._held.close()

    def _check(self, missing: set[int], deadline: float) -> None:
        for index in sorted(missing):
            name = f"rank {index} (on {self.nodes[index].host})"
            reservation.poll(self._runs[index], name, deadline)


def _node(facts: dict[str, Any], local: bool) -> Node:
    resources = facts["Resources"]
    memory = int(resources.get("memory", 0) + resources.get("object_store_memory", 0))
    cpus = max(int(resources.get("CPU", 1)), 1)
    return Node(facts["NodeID"], facts["NodeManagerAddress"], cpus, None if local else memory)
