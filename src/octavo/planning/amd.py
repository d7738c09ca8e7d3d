"""Finds AMD's GPUs in the kernel's files, and picks among them as ROCm does."""

import os
from pathlib import Path

from octavo.planning import sysfs, visibility
from octavo.spec import devices
from octavo.spec.devices import KIB, Device

_ROCR, _HIP, _CUDA = (f"{each}_VISIBLE_DEVICES" for each in ("ROCR", "HIP", "CUDA"))


def find(root: Path) -> list[Device]:
    found = _all(root)
    # HIP picks among those that ROCr leaves, and reads CUDA's variable for want of its own.
    for variable in (_ROCR, _HIP if _HIP in os.environ else _CUDA):
        if not found or visibility.hides_all(variable):
            return []
        uuids = {index: uuid for index, (uuid, _) in enumerate(found)}
        if not (indices := visibility.chosen(variable, uuids, past_repeats=variable != _ROCR)):
            cause = visibility.names_none(variable, len(found))
            among = f" among those of {_ROCR}" * (variable != _ROCR and _ROCR in os.environ)
            raise visibility.UnusableError(f"{cause}. Count from 0{among}, or unset it.")
        found = [found[index] for index in indices]
    return [device for _, device in found]


def _all(root: Path) -> list[tuple[str, Device]]:
    """Each with its UUID, if it has one."""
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
            uuid = f"GPU-{facts['unique_id']:016x}" if facts.get("unique_id") else ""
            found.append((uuid, devices.amd(name, total, target, lds, free)))
    return found
