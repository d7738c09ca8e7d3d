"""Finds the GPUs and TPUs of this machine, without a framework and without the network."""

from pathlib import Path

from octavo.planning import amd, nvidia, sysfs
from octavo.planning.visibility import UnusableError
from octavo.spec.devices import CHIPS, Device

_GOOGLE = "0x1ae0"
_TPU_IDS = {"0x005e": "v4", "0x0062": "v5p", "0x0063": "v5e", "0x006f": "v6e", "0x0076": "v7x"}
_OLD_TPU_IDS = {"0x0027", "0x0056"}


def present(root: Path) -> tuple[dict[str, list[Device]], list[str]]:
    """The devices that each value of `--device` finds, and what is amiss with any."""
    found, problems = {}, []
    for kind, find in FINDERS.items():
        try:
            found[kind] = find(root)
            problems += [f"{kind}: {each}" for device in found[kind] for each in device.warnings]
        except UnusableError as error:
            problems.append(f"{kind}: {error}")
    return found, list(dict.fromkeys(problems))


def _tpus(root: Path) -> list[Device]:
    slots = sorted((root / "sys/bus/pci/devices").glob("*"))
    ids = [sysfs.text(each / "device") for each in slots if sysfs.text(each / "vendor") == _GOOGLE]
    if _OLD_TPU_IDS.intersection(ids):
        raise UnusableError("this TPU is older than v4. Use a v4 or a newer one.")
    return [CHIPS[f"tpu-{_TPU_IDS[each]}"].device for each in ids if each in _TPU_IDS]


# Each gives what this process may use, or raises `UnusableError`. `auto` tries them in this order.
FINDERS = {"cuda": nvidia.find, "rocm": amd.find, "tpu": _tpus}
