"""Gives each rank its share of the machine that it was started on."""

from collections import Counter, defaultdict
from typing import NamedTuple

from octavo.console import log
from octavo.distributed import cores
from octavo.distributed.messages import Hello, Placement
from octavo.spec.errors import OctavoError
from octavo.spec.plan import Plan, format_bytes


class Node(NamedTuple):
    """Where a launcher has put a rank. Ranks on one node can share memory."""

    id: str
    host: str
    cpus: int  # that its ranks may use together
    memory_bytes: int | None = None  # if planning has not seen it


def place(
    plan: Plan, nodes: list[Node], hellos: list[Hello], threads: int | None
) -> list[Placement]:
    """`threads` are for all the ranks of a node, if the user chose a number."""
    if plan.device.is_host or plan.interpret:
        return _on_cores(nodes, hellos, threads)
    placements = []
    for index, (node, hello) in enumerate(zip(nodes, hellos, strict=True)):
        # A rank must see its neighbours' GPUs to reach them directly.
        visible = tuple(g for n, h in zip(nodes, hellos, strict=True) if n == node for g in h.gpus)
        placements.append(
            Placement(gpu=visible.index(hello.gpus[0]) if visible else index, visible_gpus=visible)
        )
    return placements


def check_memory(plan: Plan, nodes: list[Node]) -> None:
    for node, ranks in Counter(nodes).items():
        if plan.device.is_host and ranks * plan.peak_bytes > (node.memory_bytes or float("inf")):
            raise OctavoError(
                f"the {ranks} ranks on {node.host} need {format_bytes(ranks * plan.peak_bytes)}, "
                f"and it has {format_bytes(node.memory_bytes or 0)}. Add nodes, or lower "
                "--kv-cache-memory-bytes."
            )


def _on_cores(nodes: list[Node], hellos: list[Hello], threads: int | None) -> list[Placement]:
    neighbours = Counter(nodes)
    rivals = defaultdict(list)  # several nodes may run on the same cores
    for index, hello in enumerate(hellos):
        rivals[hello.machine, hello.cores].append(index)
    placements = [Placement()] * len(nodes)
    for (_, numa), ranks in rivals.items():
        count = sum(map(len, numa))
        if not threads:  # a quota may allow fewer
            count = min(count, sum(node.cpus for node in {nodes[index] for index in ranks}))
        if len(ranks) > count:
            log.warning(
                "%d ranks share %s on %s, which is slower than fewer ranks would be.",
                len(ranks),
                f"{count} cores" if count > 1 else "1 core",
                nodes[ranks[0]].host,
            )
            continue
        siblings = hellos[ranks[0]].siblings
        physical = tuple(tuple(core for core in node if core not in siblings) for node in numa)
        if not threads and len(ranks) <= sum(map(len, physical)):
            numa = physical
        for index, own in zip(ranks, cores.share(numa, len(ranks)), strict=True):
            allowed = (threads or nodes[index].cpus) // neighbours[nodes[index]]
            placements[index] = Placement(own, max(min(allowed, len(own)), 1))
    return placements
