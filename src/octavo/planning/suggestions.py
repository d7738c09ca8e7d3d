"""Finds settings that would fit. Each one is planned before it is offered."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from octavo.planning import shards
from octavo.planning.budget import DEFAULT_SHARE
from octavo.planning.fitting import NoRoomError, fit
from octavo.spec.config import ModelConfig
from octavo.spec.devices import MIB, Device
from octavo.spec.errors import OctavoError
from octavo.spec.flags import dashed
from octavo.spec.formats import Encoding, cache_sides
from octavo.spec.options import LONGEST_THAT_FITS, EngineOptions
from octavo.spec.plan import Plan

Change = dict[str, Any]  # of options

_MOST_FIXES = 4
_HIGHEST_SHARE = 0.98  # above it, a driver's own growth fails an allocation
_SHORT_FLAGS = {"tensor_parallel_size": "-tp", "pipeline_parallel_size": "-pp"}


def attempt(
    options: EngineOptions, config: ModelConfig, device: Device, **change: Any
) -> Plan | None:
    try:
        return fit(replace(options, **change), config, device)
    except OctavoError:
        return None


def find_fixes(
    options: EngineOptions, config: ModelConfig, device: Device, failure: NoRoomError
) -> list[str]:
    """Flags to add to the command: a length, then changes that keep it, then both."""
    # Ranks on a CPU share its memory, so there a single one fits best.
    base = {name: 1 for name in _SHORT_FLAGS if device.is_host and getattr(options, name) > 1}
    goal = _goal(options, config)

    def checked(change: Change, least: int) -> Change | None:
        """The change, if it lets `least` tokens fit, with the length if that is below the goal."""
        change = base | change
        longest = {"max_model_len": LONGEST_THAT_FITS} if least < goal else {}
        plan = attempt(options, config, device, **change | longest)
        if plan is None or plan.max_model_len < least:
            return None
        if plan.max_model_len < goal:
            change["max_model_len"] = plan.max_model_len
        return change if attempt(options, config, device, **change) else None

    def first(changes: list[Change], least: int) -> Change | None:
        return next(filter(None, (checked(change, least) for change in changes)), None)

    kinds = list(_kinds(options, config, device, failure))
    shorter, whole = checked({}, 1), [first(kind, goal) for kind in kinds]
    # Two changes are worth showing only where they gain much on the length alone.
    worthwhile = min(shorter.get("max_model_len", goal) * 3 // 2, goal) if shorter else 1
    cut = [first(kind, worthwhile) for kind, kept in zip(kinds, whole, strict=True) if not kept]
    found = [shorter, *whole, *cut]
    if not any(found):  # all the savings at once
        savings = [kind[-1] for kind in kinds if kind and not kind[-1].keys() & _SHORT_FLAGS.keys()]
        found = [checked({k: v for change in savings for k, v in change.items()}, 1)]
    return list(dict.fromkeys(_flags(change) for change in found if change))[:_MOST_FIXES]


def _goal(options: EngineOptions, config: ModelConfig) -> int:
    length = options.max_model_len
    return config.max_length if length is None or length == LONGEST_THAT_FITS else length


def _kinds(
    options: EngineOptions, config: ModelConfig, device: Device, failure: NoRoomError
) -> Iterator[list[Change]]:
    """Each kind of change, in steps from the mildest."""
    # No flag may be added to a profile, and int4 costs too much accuracy to be offered unmeasured.
    sides = cache_sides(options.kv_cache_dtype)
    if not options.kv_cache_profile and not all(each.startswith(("int", "fp8")) for each in sides):
        # A plain FP8 cache has no scales, which may be just enough.
        plain = "fp8_e4m3" if device.fp8 is Encoding.E5M2 else "fp8"
        yield [{"kv_cache_dtype": "int8"}, {"kv_cache_dtype": plain}]
    if not device.is_host:
        yield list(_more_devices(options, config))
    yield list(_cache_sizes(options, config, device, failure))
    if options.dtype == "float32":
        yield [{"dtype": "auto"}]
    if not options.enable_chunked_prefill:
        yield [{"enable_chunked_prefill": True}]
    tokens, _ = failure.budget.step_size(failure.length)
    chunked = {} if options.enable_chunked_prefill else {"enable_chunked_prefill": True}
    yield [chunked | {"max_num_batched_tokens": n} for n in (2048, 512, 64) if n < tokens]


def _more_devices(options: EngineOptions, config: ModelConfig) -> Iterator[Change]:
    sizes = [size for size in shards.tensor_sizes(config) if size > options.tensor_parallel_size]
    within_host = [size for size in sizes if size <= 8]
    yield from ({"tensor_parallel_size": size} for size in within_host)
    widest = {"tensor_parallel_size": within_host[-1]} if within_host else {}
    for stages in (2, 4, 8, 16):
        if stages > options.pipeline_parallel_size:
            yield widest | {"pipeline_parallel_size": stages}


def _cache_sizes(
    options: EngineOptions, config: ModelConfig, device: Device, failure: NoRoomError
) -> Iterator[Change]:
    budget, share = failure.budget, options.gpu_memory_utilization
    asked = budget.asked_blocks()
    if asked is None and (share or not device.is_host):
        lowest = math.floor((share or DEFAULT_SHARE) * 100) + 1
        percents = range(lowest, round(_HIGHEST_SHARE * 100) + 1)
        # Fine steps only near the top, where there is little left to give.
        yield from ({"gpu_memory_utilization": p / 100} for p in percents if p > 90 or p % 10 == 0)
        return
    most = budget.most_blocks(failure.length)
    full = budget.blocks_for(_goal(options, config))
    for count in (most if (asked or 0) > most else full, most, budget.blocks_for(failure.length)):
        if options.num_gpu_blocks_override:
            whole = count / len(budget.groups)
            yield {
                "num_gpu_blocks_override": max(int(whole), 1) if count == most else math.ceil(whole)
            }
        else:
            mib = budget.cache_bytes(count) / MIB
            rounded = math.floor(mib) if count == most else math.ceil(mib)
            yield {"kv_cache_memory_bytes": f"{rounded}M"}


def _flags(change: Change) -> str:
    words = (
        _SHORT_FLAGS.get(name, dashed(name)) + ("" if value is True else f" {value}")
        for name, value in change.items()
    )
    return " ".join(words)
