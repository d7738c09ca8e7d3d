"""Lists NVIDIA's GPUs as NVML sees them: through its Python package, or through nvidia-smi."""

import importlib
import re
import subprocess
import threading
from contextlib import suppress
from typing import Any, NamedTuple

from octavo.spec import devices
from octavo.spec.devices import MIB, Device
from octavo.spec.errors import first_line

_SECONDS = 30  # waking many GPUs is slow, and a broken one may never answer
_QUERY = "--query-gpu=index,uuid,memory.total,memory.free,compute_cap,name,mig.mode.current"
_ROW = re.compile(r"(\d+), (.*?), (.*?), (.*?), (.*?), (.*?)(?:, (Enabled|Disabled|\[.*\]))?")
_MIG = "it is in MIG mode"  # and so its memory is not what a process gets


class Card(NamedTuple):
    uuid: str
    device: Device | None  # none if it has a fault, or its memory cannot be read


class Listing(NamedTuple):
    cards: dict[int, Card]  # by index
    faults: list[str]


def by_library() -> Listing | str:
    """Or why there is none."""
    outcome: list[Listing | str] = []

    def ask() -> None:
        try:
            outcome.append(_list(importlib.import_module("pynvml")))
        except ImportError:
            outcome.append("nvidia-ml-py is not installed")
        except Exception as error:  # other packages go by this module's name too
            outcome.append(f"NVML failed ({first_line(error)})")

    (thread := threading.Thread(target=ask, daemon=True)).start()
    thread.join(_SECONDS)
    return outcome[0] if outcome else f"NVML gave no answer in {_SECONDS} s"


def _list(nvml: Any) -> Listing:
    listing = Listing({}, [])
    nvml.nvmlInit()
    try:
        for index in range(nvml.nvmlDeviceGetCount()):
            try:
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                uuid = nvml.nvmlDeviceGetUUID(handle)
                listing.cards[index] = Card(uuid, None)
                if _in_mig_mode(nvml, handle):
                    listing.faults.append(f"GPU {index}: {_MIG}")
                else:
                    listing.cards[index] = Card(uuid, _device(nvml, handle))
            except nvml.NVMLError as error:
                listing.faults.append(f"GPU {index}: NVML says {first_line(error)}")
    finally:
        nvml.nvmlShutdown()
    return listing


def _in_mig_mode(nvml: Any, handle: Any) -> bool:
    with suppress(nvml.NVMLError):  # most GPUs have no such mode
        return bool(nvml.nvmlDeviceGetMigMode(handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE)
    return False


def _device(nvml: Any, handle: Any) -> Device:
    memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    if not memory.total:  # the GPU shares the host's
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    name = nvml.nvmlDeviceGetName(handle)
    return devices.nvidia(name, memory.total, 10 * major + minor, memory.free)


def by_command() -> Listing:
    listing, notices = Listing({}, []), []
    command = ["nvidia-smi", _QUERY, "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_SECONDS)
    except FileNotFoundError:
        return listing
    except subprocess.TimeoutExpired:
        return Listing({}, [f"nvidia-smi gave no answer in {_SECONDS} s"])
    except OSError as error:
        return Listing({}, [f"nvidia-smi cannot run ({error.strerror})"])
    for line in (done.stdout + b"\n" + done.stderr).decode(errors="replace").splitlines():
        if not (row := _ROW.fullmatch(line.strip())):
            notices += [line.strip()[:200].rstrip(".")] * bool(line.strip())
            continue
        index, uuid, total, free, capability, name, mig = row.groups()
        figures = (total, free, capability.replace(".", ""))
        device = None
        if mig == "Enabled":
            listing.faults.append(f"GPU {index}: {_MIG}")
        elif unread := [each for each in figures if not each.isdecimal()]:
            listing.faults.append(f"GPU {index}: nvidia-smi gives {unread[0]} for {name}")
        else:
            device = devices.nvidia(name, int(total) * MIB, int(figures[2]), int(free) * MIB)
        listing.cards[int(index)] = Card(uuid, device)
    if done.returncode or (notices and not listing.cards):  # one bad GPU leaves the others' rows
        words = notices[0] if notices else f"status {done.returncode}"
        listing.faults.append(f"nvidia-smi failed ({words})")
    return listing
