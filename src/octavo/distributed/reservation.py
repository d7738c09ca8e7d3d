"""Room on a Ray cluster: a bundle for each stage, which keeps its tensor group on one node."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from octavo.spec.errors import OctavoError, RankError, first_line

PLACE_SECONDS = 60
JOIN_SECONDS = 120
# Enough to keep a rank off nodes with no CPUs. More would keep ranks from sharing cores.
RANK_CPU = 0.01


class Reservation(NamedTuple):
    group: Any
    nodes: list[dict[str, Any]]  # Ray's facts, for each stage

    def strategy(self, stage: int) -> Any:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        return PlacementGroupSchedulingStrategy(self.group, stage)


def gpu_counts() -> list[int]:
    import ray

    return [int(each["Resources"].get("GPU", 0)) for each in ray.nodes() if each["Alive"]]


def reserve(held: ExitStack, width: int, stages: int, on_gpus: bool) -> Reservation:
    import ray

    gpus = gpu_counts()
    if on_gpus and sum(count // width for count in gpus) < stages:
        raise OctavoError(
            f"-tp {width} -pp {stages} needs {width * stages} GPUs, each {width} on one node, "
            f"and Ray's nodes have {', '.join(map(str, gpus))}. Add nodes, or lower the sizes."
        )
    bundle = {"CPU": round(RANK_CPU * width, 2)} | ({"GPU": width} if on_gpus else {})
    # GPUs of one node have the fastest links. A CPU stage gains most from a node of its own.
    group = ray.util.placement_group([bundle] * stages, "PACK" if on_gpus else "SPREAD")
    at_end(held, ray.util.remove_placement_group, group)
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
    return Reservation(group, [nodes[chosen[stage]] for stage in range(stages)])


def poll(run: Any, name: str, deadline: float, seconds: float = 0) -> Any:
    """The result of a call that is made for a rank, or None if it has not come yet."""
    import ray

    try:
        return ray.get(run, timeout=seconds)
    except ray.exceptions.GetTimeoutError:
        pass
    except ray.exceptions.RayError as error:
        cause = [line for line in str(error).splitlines() if line.strip()][-1]
        raise RankError(
            f"{name} cannot start: {first_line(Exception(cause))}. Check that its node has the "
            "same Octavo, and can connect to this one."
        ) from None
    if time.monotonic() > deadline:
        raise RankError(f"{name} did not start in {JOIN_SECONDS} s. See Ray's log.")
    return None


def at_end(held: ExitStack, call: Callable[..., Any], *arguments: Any) -> None:
    import ray

    @held.callback
    def end() -> None:
        if ray.is_initialized():  # else the ranks are gone, and the call would start a Ray
            call(*arguments)
