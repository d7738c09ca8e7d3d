"""The device to plan for on a Ray cluster: its workers', since the driver's node may be unlike."""

from collections import Counter
from dataclasses import replace
from functools import partial

from octavo.distributed import ray_session
from octavo.distributed.survey import Site, survey
from octavo.planning import host
from octavo.spec.devices import Device
from octavo.spec.errors import OctavoError
from octavo.spec.options import EngineOptions

_TAKES_GPUS = {"auto": None, "cpu": False, "cuda": True, "rocm": True}


def probe(options: EngineOptions) -> Device:
    """This machine's, unless the ranks will run on a cluster."""
    if options.device not in _TAKES_GPUS or options.interpret or not ray_session.has_cluster():
        return host.probe(options)
    sites = _survey(options, options.device)
    # A node that cannot drive its GPU has said why. CPU stages are placed in another way.
    if all(each.device.is_host for each in sites) and (warnings := _warnings(sites)):
        return replace(_processors(_survey(options, "cpu")), warnings=warnings)
    return common_device(sites)


def common_device(sites: list[Site]) -> Device:
    """One on which a plan fits every stage."""
    first, warnings = sites[0], _warnings(sites)
    if other := next((each for each in sites if each.device.isa != first.device.isa), None):
        raise OctavoError(
            f"Ray's nodes are unlike: {first.host} has {first.device.name}, and {other.host} has "
            f"{other.device.name}. Give the cluster one kind of device, and the same packages."
            + "".join(f"\n{each}" for each in warnings)
        )
    if first.device.is_host:
        return replace(_processors(sites), warnings=warnings)
    fullest = min((each.device for each in sites), key=lambda each: each.available_bytes)
    memory = min(each.device.memory_bytes for each in sites)
    return replace(fullest, memory_bytes=memory, warnings=warnings)


def _survey(options: EngineOptions, device: str) -> list[Site]:
    width, stages = options.tensor_parallel_size, options.pipeline_parallel_size
    on_node = partial(_on_node, device, options.cpu_isa, options.cpu_threads, width)
    return survey(on_node, width, stages, _TAKES_GPUS[device])


def _on_node(device: str, isa: str, threads: int | None, width: int) -> Device:
    return host.probe(
        EngineOptions(
            model="any",
            device=device,
            cpu_isa=isa,
            cpu_threads=threads,
            tensor_parallel_size=width,
            distributed_executor_backend="ray",
        )
    )


def _processors(sites: list[Site]) -> Device:
    """Planning shares a host's memory evenly among all ranks, so each stage counts as the least."""
    sharers, devices = Counter(each.node for each in sites), [each.device for each in sites]
    least = min(sites, key=lambda each: each.device.available_bytes // sharers[each.node])
    memory = min(each.device.memory_bytes * len(sites) // sharers[each.node] for each in sites)
    return replace(
        least.device,
        memory_bytes=memory,
        free_bytes=least.device.available_bytes * len(sites) // sharers[least.node],
        limit=f"{len(sharers)} nodes' memory" if len(sharers) > 1 else least.device.limit,
        native=min((each.native for each in devices), key=len),
        torch_bytes=max(each.torch_bytes for each in devices),
    )


def _warnings(sites: list[Site]) -> tuple[str, ...]:
    named = (f"{site.host}: {each}" for site in sites for each in site.device.warnings)
    return tuple(dict.fromkeys(named))
