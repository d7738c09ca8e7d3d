"""Starts ranks as Ray actors. Ray places them and ends them, and has no part in a step."""

import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from octavo.distributed import placement, ray_session, rendezvous
from octavo.distributed.placement import Node
from octavo.spec.errors import OctavoError, RankError, first_line
from octavo.spec.plan import Plan

PLACE_SECONDS = 60
_JOIN_SECONDS = 120
_END_SECONDS = 15
# Enough to keep a rank off nodes with no CPUs. More would keep ranks from sharing cores.
_CPU = 0.01


class OctavoRank:
    def run(self, address: tuple[str, int], key: bytes, index: int, home: str | None) -> None:
        import ray

        if home:
            os.environ["HOME"] = home
        from octavo.distributed.channel import ControlChannel
        from octavo.distributed.worker import serve

        connection = socket.create_connection(address, _JOIN_SECONDS / 4)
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
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        group, places = self._place()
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
        actors = ray.remote(num_cpus=_CPU, num_gpus=self._gpus)(OctavoRank)
        self._at_end(
            lambda: ray.wait(self._runs, num_returns=len(self._runs), timeout=_END_SECONDS)
        )
        for index in range(plan.ranks):
            strategy = PlacementGroupSchedulingStrategy(group, index // plan.tensor_parallel)
            actor = actors.options(scheduling_strategy=strategy).remote()
            self._at_end(ray.kill, actor)
            self._runs.append(actor.run.remote(address, key, index, home))
        deadline = time.monotonic() + _JOIN_SECONDS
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

    def _place(self) -> tuple[Any, list[dict[str, Any]]]:
        """A bundle for each stage keeps its tensor group on one node. Gives each stage's node."""
        import ray

        width, stages = self._plan.tensor_parallel, self._plan.pipeline_parallel
        gpus = [int(each["Resources"].get("GPU", 0)) for each in ray.nodes() if each["Alive"]]
        if self._gpus and sum(count // width for count in gpus) < stages:
            raise OctavoError(
                f"-tp {width} -pp {stages} needs {width * stages} GPUs, each {width} on one node, "
                f"and Ray's nodes have {', '.join(map(str, gpus))}. Add nodes, or lower the sizes."
            )
        bundle = {"CPU": round(_CPU * width, 2)} | ({"GPU": width} if self._gpus else {})
        # GPUs of one node have the fastest links. A CPU stage gains most from a node of its own.
        group = ray.util.placement_group([bundle] * stages, "PACK" if self._gpus else "SPREAD")
        self._at_end(ray.util.remove_placement_group, group)
        deadline = time.monotonic() + PLACE_SECONDS
        while not group.wait(1):  # in short waits, which Ctrl-C can come between
            if time.monotonic() > deadline:
                free = {kind: ray.available_resources().get(kind, 0) for kind in bundle}
                raise OctavoError(
                    f"in {PLACE_SECONDS} s Ray found no room for {stages} x {bundle}; free are "
                    f"{free}. End other jobs, or add nodes."
                )
        nodes = {each["NodeID"]: each for each in ray.nodes()}
        chosen = ray.util.placement_group_table(group)["bundles_to_node_id"]
        return group, [nodes[chosen[stage]] for stage in range(stages)]

    def _check(self, missing: set[int], deadline: float) -> None:
        import ray

        for index in sorted(missing):
            name = f"rank {index} (on {self.nodes[index].host})"
            try:
                ray.get(self._runs[index], timeout=0)
            except ray.exceptions.GetTimeoutError:
                pass
            except ray.exceptions.RayError as error:
                cause = [line for line in str(error).splitlines() if line.strip()][-1]
                raise RankError(
                    f"{name} cannot start: {first_line(Exception(cause))}. Check that its node has "
                    "the same Octavo, and can connect to this one."
                ) from None
            if time.monotonic() > deadline:
                raise RankError(f"{name} did not start in {_JOIN_SECONDS} s. See Ray's log.")

    def _at_end(self, call: Callable[..., Any], *arguments: Any) -> None:
        import ray

        @self._held.callback
        def end() -> None:
            if ray.is_initialized():  # else the ranks are gone, and the call would start a Ray
                call(*arguments)


def _node(facts: dict[str, Any], local: bool) -> Node:
    resources = facts["Resources"]
    memory = int(resources.get("memory", 0) + resources.get("object_store_memory", 0))
    cpus = max(int(resources.get("CPU", 1)), 1)
    return Node(facts["NodeID"], facts["NodeManagerAddress"], cpus, None if local else memory)
