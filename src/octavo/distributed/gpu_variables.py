"""Keeps the variables that choose GPUs in agreement between Ray, a rank and the GPU's runtime.

On AMD's GPUs, Ray reads and writes HIP's variable, or CUDA's if it cannot load ROCm's SMI library.
HIP obeys its own and else CUDA's, among the GPUs that ROCr's leaves.
"""

import os

from octavo.distributed.messages import Placement
from octavo.spec.devices import Device
from octavo.spec.errors import OctavoError, shown

_ROCR, _HIP, _CUDA = (f"{each}_VISIBLE_DEVICES" for each in ("ROCR", "HIP", "CUDA"))


def for_ray(device: Device) -> dict[str, str]:
    """What a Ray must start with to count the GPUs that planning did."""
    if not device.isa.startswith("gfx"):
        return {}
    chosen = os.environ.get(_HIP, os.environ.get(_CUDA))
    if chosen is None and _ROCR in os.environ:  # Ray refuses that one alone
        chosen = ",".join(map(str, range(len(os.environ[_ROCR].split(",")))))
    return {} if chosen is None else {_HIP: chosen, _CUDA: chosen}


def for_rank(device: Device, placement: Placement) -> dict[str, str]:
    """What lets a rank see its neighbours' GPUs beside the one that Ray gave it."""
    if not placement.visible_gpus:
        return {}
    names = (_HIP, _CUDA) if device.isa.startswith("gfx") else (_CUDA,)
    own = placement.visible_gpus[placement.gpu]
    for name in names:
        # Then Ray has counted by the other variable, and this GPU may be someone else's.
        if own not in map(str.strip, os.environ.get(name, own).split(",")):
            raise OctavoError(
                f"Ray gave it GPU {own}, which {name}={shown(os.environ[name])} hides. Start Ray "
                f"on its node with {' and '.join(names)} set to the same GPUs."
            )
    return dict.fromkeys(names, ",".join(placement.visible_gpus))
