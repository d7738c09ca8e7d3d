"""Tells libtpu that this host's chips are a whole slice. It would wait for the slice's other hosts.

On Compute Engine only the metadata server knows of those, so every host is treated alike.
"""

from collections.abc import MutableMapping
from pathlib import Path

from octavo.spec.errors import OctavoError

_PCI = Path("/sys/bus/pci/devices")
_GOOGLE, _TPUS = 0x1AE0, {0x5E, 0x62, 0x63, 0x6F, 0x76}  # its disks and network cards are there too
_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}  # how so many chips are wired


def isolate_host(environment: MutableMapping[str, str]) -> None:
    """Has an effect only before libtpu starts. Without a chip, it leaves JAX to say so."""
    if not (bounds := _chip_bounds(environment)):
        return
    port = environment.get("TPU_PROCESS_PORT") or "8476"
    # libtpu has two names for the bounds and for the index, and a platform may have set either.
    environment.update(
        TPU_PROCESS_BOUNDS="1,1,1",
        TPU_HOST_BOUNDS="1,1,1",
        TPU_CHIPS_PER_PROCESS_BOUNDS=bounds,
        TPU_CHIPS_PER_HOST_BOUNDS=bounds,
        CLOUD_TPU_TASK_ID="0",
        TPU_WORKER_ID="0",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_PROCESS_ADDRESSES=f"localhost:{port}",
        TPU_PROCESS_PORT=port,
        TPU_TOPOLOGY_WRAP="false,false,false",  # the links that close a torus join hosts
        TPU_TOPOLOGY_ALT="false",
    )
    if topology := environment.get("TPU_TOPOLOGY"):
        environment["TPU_TOPOLOGY"] = "x".join(bounds.split(",")[: topology.count("x") + 1])
    for name in [each for each in environment if each.startswith("MEGASCALE_")]:
        del environment[name]  # these name other slices


def _chip_bounds(environment: MutableMapping[str, str]) -> str | None:
    """Of the chips that this process may use. A container's share may be less than the bus has."""
    if bounds := environment.get("TPU_CHIPS_PER_PROCESS_BOUNDS"):
        return bounds
    if visible := environment.get("TPU_VISIBLE_CHIPS"):
        count = len(visible.split(","))
    elif bounds := environment.get("TPU_CHIPS_PER_HOST_BOUNDS"):
        return bounds
    else:  # a v7x is two functions at one address
        count = len({each.stem for each in _PCI.glob("*") if _is_tpu(each)})
    if count and count not in _BOUNDS:
        raise OctavoError(
            f"{count} TPU chips are visible, and libtpu joins 1, 2, 4 or 8. List so many in "
            "TPU_VISIBLE_CHIPS."
        )
    return _BOUNDS.get(count)


def _is_tpu(function: Path) -> bool:
    try:
        vendor, device = (int((function / name).read_text(), 16) for name in ("vendor", "device"))
    except (OSError, ValueError):
        return False
    return vendor == _GOOGLE and device in _TPUS
