"""Presents fused experts as if each matrix had tensors of its own."""

from functools import partial

import numpy as np

from octavo.checkpoint.files import Stored
from octavo.spec.weights import FUSED_EXPERTS, Weight, fused_module

# What the suffix of a fused tensor is called in a module of its own.
_SUFFIXES = {
    "": "weight",
    "blocks": "weight_packed",
    "scales": "weight_scale",
    "scale": "weight_scale",
    "scale_inv": "weight_scale_inv",
}


def unstack(tensors: dict[str, Stored], table: list[Weight], interleaved: bool) -> None:
    """A fused tensor is [expert, output, ...], with the gates first. If `interleaved`, they are the
    even outputs, and 16-bit weights are [expert, input, output]."""
    stacks = {fused_module(each): each for each in table if each.experts and each.columns}
    for key in list(tensors):
        if not (match := FUSED_EXPERTS.fullmatch(key)) or match[1] not in stacks:
            continue
        weight, stored, suffix = stacks[match[1]], tensors.pop(key), match[2]
        if stored.shape[:1] not in ((), (1,), (weight.experts,)) or 0 in stored.shape:
            raise stored.error(
                f"has the shape {list(stored.shape)}, but config.json calls for {weight.experts} "
                "experts. Check that the two belong together."
            )
        suffix = _SUFFIXES.get(suffix, suffix)
        transposed = interleaved and suffix == "weight" and len(stored.shape) == 3
        for member in weight.members:
            for index, part in enumerate(weight.parts):
                view = partial(_view, member, index, interleaved, transposed)
                shape = view(np.broadcast_to(np.uint8(0), stored.shape or (1,))).shape
                name = member.tensor(part).removesuffix("weight") + suffix
                tensors[name] = stored._replace(shape=shape, view=view, whole=stored.shape)


def _view(
    member: Weight, part: int, interleaved: bool, transposed: bool, fused: np.ndarray
) -> np.ndarray:
    """What has no axis to share out, such as one scale for all, goes to each whole."""
    x: np.ndarray = fused[min(member.expert, len(fused) - 1), ...]
    x, parts = x.T if transposed else x, len(member.parts)
    if x.ndim == 0 or len(x) % parts:
        return x
    return x[part::parts] if interleaved else np.split(x, parts)[part]
