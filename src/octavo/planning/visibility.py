"""The `*_VISIBLE_DEVICES` variables, by which a process sees some of its machine's GPUs."""

import os
from collections.abc import Mapping

from octavo.spec.errors import OctavoError, shown

_NONE = ("", "-1", "NoDevFiles")  # the last is Slurm's


class UnusableError(OctavoError):
    """An accelerator seems to be here, and cannot be used. It names the cause and the fix."""


def hides_all(variable: str) -> bool:
    """On purpose, which needs no warning."""
    return variable in os.environ and os.environ[variable].split(",")[0].strip() in _NONE


def chosen(variable: str, uuids: Mapping[int, str], past_repeats: bool = False) -> list[int]:
    """The indices that a variable names, by number or by the start of a UUID, in its order.

    The list ends at the first word that does not name exactly one GPU, or names one again.
    """
    if variable not in os.environ:
        return list(uuids)
    indices: list[int] = []
    for word in (each.strip().lower() for each in os.environ[variable].split(",")):
        by_uuid = word.startswith("gpu-") and word != "gpu-"
        named = [
            index
            for index, uuid in uuids.items()
            if word == str(index) or (by_uuid and uuid.lower().startswith(word))
        ]
        if len(named) != 1 or (named[0] in indices and not past_repeats):
            break
        indices += named
    return list(dict.fromkeys(indices))


def names_none(variable: str, count: int) -> str:
    return f"{variable}={shown(os.environ[variable])} names none of the GPUs here ({count})"
