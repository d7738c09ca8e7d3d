"""Finds the NVIDIA GPUs that this process may use.

NVML knows whole GPUs. Where that does not settle what a process gets, CUDA's driver is asked:
with MIG, with memory that is the host's or may not be read, and beside a broken GPU.
"""

import re
from dataclasses import replace
from pathlib import Path

from octavo.planning import cuda_driver, nvml, sysfs, visibility
from octavo.spec import devices
from octavo.spec.devices import KIB, Device

_VARIABLE = "CUDA_VISIBLE_DEVICES"
_DRIVER_FILES = ("dev/nvidiactl", "proc/driver/nvidia", "dev/dxg")  # the last in WSL
_NO_GPU = re.compile("^$|libcuda|no CUDA-capable device")  # as in a container that was given none
_FIX = f"Check nvidia-smi -L, and name a working GPU or MIG instance by its UUID in {_VARIABLE}."


def find(root: Path) -> list[Device]:
    if visibility.hides_all(_VARIABLE):
        return []
    has_driver = any((root / each).exists() for each in _DRIVER_FILES)
    (cards, faults), warnings = _listing(has_driver)
    found, indices = [], visibility.chosen(_VARIABLE, {i: card.uuid for i, card in cards.items()})
    for index in indices:
        if (device := cards[index].device) is None:
            break  # ranks count GPUs from the first, so none after it can be reached
        found.append(device)
    if cards and not indices:
        faults = [*faults, visibility.names_none(_VARIABLE, len(cards))]
    if has_driver and (faults or not found):
        gpus, failure = cuda_driver.ask()
        if gpus:
            found = [_device(root, each) for each in gpus]
            faults = [f"CUDA cannot use GPU {len(gpus)} ({failure})"] * bool(failure)
        elif faults or not _NO_GPU.search(failure):
            faults = [*faults[:2], f"CUDA finds no GPU ({failure or 'it lists none'})"]
    problem = f"{'; '.join(faults[:3])}. {_FIX}"
    if faults and not found:
        raise visibility.UnusableError(problem)
    if faults:
        warnings += (f"Not every GPU can be used: {problem}",)
    return [replace(each, warnings=warnings) for each in found]


def _listing(has_driver: bool) -> tuple[nvml.Listing, tuple[str, ...]]:
    """With any warning. A machine without the driver does not pay for importing the library."""
    answer = nvml.by_library() if has_driver else "there is no /dev/nvidiactl"
    if not isinstance(answer, str):
        if answer.cards:
            return answer, ()
        listing, why = nvml.by_command(), "NVML lists none"
        listing.faults.extend(answer.faults)
    else:
        listing, why = nvml.by_command(), answer
    warning = (
        f"Only nvidia-smi sees a GPU: {why}. Run pip install nvidia-ml-py, and check that "
        "libnvidia-ml.so.1 can be loaded."
    )
    return listing, (warning,) * bool(listing.cards)


def _device(root: Path, gpu: cuda_driver.Gpu) -> Device:
    free = gpu.free
    if gpu.integrated:  # CUDA counts the cached files as taken
        free = max(free, sysfs.table(root / "proc/meminfo").get("MemAvailable", 0) * KIB)
    return devices.nvidia(gpu.name, gpu.total, gpu.capability, min(free, gpu.total))
