"""How much of a device's memory a rank may take."""

from typing import NamedTuple

from octavo.planning import overheads
from octavo.spec.devices import Device
from octavo.spec.options import EngineOptions
from octavo.spec.plan import format_bytes

DEFAULT_SHARE = 0.92


class Usage(NamedTuple):
    """The bytes of one rank."""

    weights: int
    cache: int
    working: int
    runtime: int
    draft: int = 0  # all of a draft model's


class Limit(NamedTuple):
    """A bound on the sum of some fields of `Usage`."""

    size: int
    name: str
    fields: tuple[str, ...] = Usage._fields

    def excess(self, usage: Usage) -> int:
        return int(sum(getattr(usage, field) for field in self.fields)) - self.size


def limits_for(options: EngineOptions, device: Device, fixed_cache: bool) -> list[Limit]:
    """The device's own is first. A cache of a size that is asked for overrides the share."""
    memory, share = device.memory_bytes, options.gpu_memory_utilization
    whole = f"the {'machine' if device.is_host else device.name}'s {format_bytes(memory)}"
    if device.limit:
        whole = f"{device.limit} of {format_bytes(memory)}"
    free = min(device.available_bytes, memory)
    name = whole if free == memory else f"the {format_bytes(free)} free of {whole}"
    if device.is_host:
        server = overheads.least_server_bytes(options)
        free = max(free - server, 0)
        name += f", less {format_bytes(server)} for a server"
    limits = [Limit(free, name)]
    if not fixed_cache:
        if device.is_host and share is None:
            limits.append(Limit(memory // 2, f"half of {whole}", ("cache",)))
        else:
            share = share or DEFAULT_SHARE
            fields = ("weights", "cache", "draft") if device.backend == "tpu" else Usage._fields
            name = f"--gpu-memory-utilization {share:g} of {whole}"
            limits.append(Limit(int(share * memory), name, fields))
    if not device.is_host or options.ranks == 1:
        return limits
    return [
        Limit(size // options.ranks, f"{name}, shared by {options.ranks} ranks", fields)
        for size, name, fields in limits
    ]
