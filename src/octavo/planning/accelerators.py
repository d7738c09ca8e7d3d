"""Finds the GPUs and TPUs of this machine, without a framework and without the network."""

import os
import subprocess
from pathlib import Path

from octavo.planning import sysfs
from octavo.spec import devices
from octavo.spec.devices import CHIPS, KIB, MIB, Device

_QUERY = "--query-gpu=index,uuid,memory.total,memory.free,compute_cap,name"
_GOOGLE = "0x1ae0"
_TPU_IDS = {"0x005e": "v4", "0x0062": "v5p", "0x0063": "v5e", "0x006f": "v6e", "0x0076": "v7x"}


def present(root: Path) -> dict[str, list[Device]]:
    """The devices that each value of `--device` finds."""
    return {kind: find(root) for kind, find in FINDERS.items()}


def _nvidia(root: Path) -> list[Device]:
    command = ["nvidia-smi", _QUERY, "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(command, capture_output=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    found = []
    for line in answer.decode(errors="replace").splitlines():
        try:
            index, uuid, total, free, capability, name = map(str.strip, line.split(",", 5))
            generation = int(capability.replace(".", ""))
            device = devices.nvidia(name, int(total) * MIB, generation, int(free) * MIB)
        except ValueError:  # a notice, or [N/A] from a GPU with no memory of its own
            continue
        found.append((index, uuid, device))
    chosen = _listed("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return [device for _, _, device in found]
    return [
        device
        for word in chosen
        for index, uuid, device in found
        if word == index or (word.startswith("GPU-") and uuid.startswith(word))
    ]


def _amd(root: Path) -> list[Device]:
    found = []
    nodes = (root / "sys/class/kfd/kfd/topology/nodes").glob("*")
    for node in sorted(nodes, key=lambda each: each.name.zfill(8)):
        facts = sysfs.table(node / "properties")
        card = root / f"sys/class/drm/renderD{facts.get('drm_render_minor')}/device"
        version, total = facts.get("gfx_target_version"), sysfs.number(card / "mem_info_vram_total")
        if version and total:  # processors are nodes too
            target = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
            name = sysfs.text(card / "product_name") or f"AMD {target}"
            free = total - (sysfs.number(card / "mem_info_vram_used") or 0)
            lds = facts.get("lds_size_in_kb", 64) * KIB
            found.append(devices.amd(name, total, target, lds, free))
    for variable in ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):  # the second picks among those
        if (chosen := _listed(variable)) is not None:
            by_index = {str(index): device for index, device in enumerate(found)}
            found = [by_index[word] for word in chosen if word in by_index]
    return found


def _tpus(root: Path) -> list[Device]:
    slots = sorted((root / "sys/bus/pci/devices").glob("*"))
    ids = [sysfs.text(each / "device") for each in slots if sysfs.text(each / "vendor") == _GOOGLE]
    return [CHIPS[f"tpu-{_TPU_IDS[each]}"].device for each in ids if each in _TPU_IDS]


def _listed(variable: str) -> list[str] | None:
    value = os.environ.get(variable)
    return None if value is None else [word.strip() for word in value.split(",")]


FINDERS = {"cuda": _nvidia, "rocm": _amd, "tpu": _tpus}
