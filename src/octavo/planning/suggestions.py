"""Finds settings that would fit. Each one is planned before it is offered."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from octavo.planning import adapters, shards
from octavo.planning.fitting import NoRoomError, fit
from octavo.planning.inputs import Inputs
from octavo.planning.limits import DEFAULT_SHARE
from octavo.spec.config import ModelConfig
from octavo.spec.devices import MIB, Device
from octavo.spec.errors import OctavoError
from octavo.spec.formats import Encoding, cache_sides
from octavo.spec.options import LONGEST_THAT_FITS, EngineOptions
from octavo.spec.plan import Plan

Change = dict[str, Any]  # of options

_MOST_FIXES = 5
_HIGHEST_SHARE = 0.98  # above it, a driver's own growth fails an allocation
_RANKS = ("tensor_parallel_size", "pipeline_parallel_size")
# Of any other kind of change, the last step saves most.
_UNORDERED = (*_RANKS, "kv_cache_dtype", "kv_cache_memory_bytes", "num_gpu_blocks_override")
# What a change costs the user, as a rank among the others.
_COSTS = {
    "gpu_memory_utilization": 1,  # spare memory
    "kv_cache_memory_bytes": 1,
    "num_gpu_blocks_override": 1,
    "enable_chunked_prefill": 1,
    "max_cpu_loras": 2,  # speed
    "max_loras": 3,
    "max_num_batched_tokens": 4,
    "num_state_slots": 6,  # and prefix hits
    "dtype": 8,  # a trace of accuracy
    "kv_cache_dtype": 16,
    "max_model_len": 32,  # long requests
    "max_lora_rank": 48,  # large adapters
    "quantization": 64,  # accuracy
    "tensor_parallel_size": 128,  # more devices
    "pipeline_parallel_size": 256,
}
# And what it adds to go below a step that keeps a device busy, or a length that holds a chat.
_USEFUL_STEP, _TOO_SLOW = 512, 20
_USEFUL_LENGTH, _TOO_SHORT = 2048, 512


def attempt(
    options: EngineOptions, config: ModelConfig, device: Device, **change: Any
) -> Plan | None:
    try:
        options = replace(options, **change)
        if change.keys() & {"max_loras", "max_lora_rank"}:
            config = adapters.with_room(options, config)
        return fit(options, config, device)
    except OctavoError:
        return None


def at_any_length(inputs: Inputs, **change: Any) -> Plan | None:
    """The plan with some options changed, and with a shorter length if it must be."""
    shorter: dict[str, Any] = change | {"max_model_len": LONGEST_THAT_FITS}
    return attempt(*inputs, **change) or attempt(*inputs, **shorter)


def find_fixes(
    options: EngineOptions, config: ModelConfig, device: Device, failure: NoRoomError
) -> list[str]:
    """Flags to add to the command, the cheapest first."""
    # Ranks on a CPU share its memory, so there a single one fits best.
    base = {name: 1 for name in _RANKS if device.is_host and getattr(options, name) > 1}
    goal = _goal(options, config)

    @functools.cache
    def reach(**change: Any) -> int:
        plan = attempt(options, config, device, **base | change, max_model_len=LONGEST_THAT_FITS)
        return plan.max_model_len if plan else 0

    def first(steps: list[Change], least: int) -> Change | None:
        """The first that lets `least` tokens fit, with the length if that is below the goal."""
        if not steps[-1].keys() & _UNORDERED and reach(**steps[-1]) < least:
            return None
        for step in steps:
            if (length := reach(**step)) >= least:
                change = base | step | ({"max_model_len": length} if length < goal else {})
                if attempt(options, config, device, **change):
                    return change
        return None

    def cost(change: Change) -> int:
        total = sum(_COSTS[name] for name in change.keys() - base)
        if change.get("max_num_batched_tokens", _USEFUL_STEP) < _USEFUL_STEP:
            total += _TOO_SLOW
        too_short = change.get("max_model_len", goal) < min(goal, _USEFUL_LENGTH)
        return total + _TOO_SHORT * too_short

    kinds = [kind for kind in _kinds(options, config, device, failure) if kind]
    whole = [first(kind, goal) for kind in kinds]
    partial = [kind for kind, kept in zip(kinds, whole, strict=True) if not kept]
    # Two changes are worth showing only where they gain much on the length alone.
    worthwhile = min(reach() * 3 // 2, goal) or 1
    cut = [first(kind, worthwhile) for kind in partial]
    found = [change for change in (first([{}], 1), *whole, *cut) if change]
    # Or where they keep the length for less than any one does.
    cheapest = min([*map(cost, found), _COSTS["max_model_len"]])
    for one, two in itertools.combinations(partial, 2):
        steps = [a | b for b in two for a in one if cost(a | b) < cheapest]
        if steps and (both := first(steps, goal)):
            found.append(both)
            cheapest = cost(both)
    if not found:  # all the savings at once
        savings = [kind[-1] for kind in kinds if not kind[-1].keys() & _RANKS]
        found += filter(None, [first([{k: v for each in savings for k, v in each.items()}], 1)])
    return list(dict.fromkeys(map(_flags, sorted(found, key=cost))))[:_MOST_FIXES]


def _goal(options: EngineOptions, config: ModelConfig) -> int:
    return options.fixed_length or config.max_length


def _kinds(
    options: EngineOptions, config: ModelConfig, device: Device, failure: NoRoomError
) -> Iterator[list[Change]]:
    """Each kind of change, in steps from the mildest."""
    if not options.kv_cache_profile:  # no flag may be added to one
        yield [{"kv_cache_dtype": name} for name in _smaller_formats(options, device)]
    if not config.quantization and not options.quantization:
        yield [{"quantization": "int8"}]
    if not device.is_host:
        yield list(_more_devices(options, config))
    yield list(_cache_sizes(options, config, device, failure))
    if config.graph.states:
        slots = failure.budget.slots(failure.budget.blocks_for(_goal(options, config)))
        yield [{"num_state_slots": n} for n in (1024, 256, 64, 32, 16, 8, 4) if n < slots]
    if config.adapter_slots:
        yield list(_fewer_adapters(options, device))
        yield [{"max_lora_rank": n} for n in (128, 64, 32, 16) if n < options.max_lora_rank]
    if options.dtype == "float32":
        yield [{"dtype": "auto"}]
    if not options.enable_chunked_prefill:
        yield [{"enable_chunked_prefill": True}]
    tokens, _ = failure.budget.step_size(failure.length)
    chunked = {} if options.enable_chunked_prefill else {"enable_chunked_prefill": True}
    yield [chunked | {"max_num_batched_tokens": n} for n in (2048, 512, 64) if n < tokens]


def _smaller_formats(options: EngineOptions, device: Device) -> list[str]:
    """With its 8-bit copies, int4 takes more than int8 does for short sequences."""
    sides = cache_sides(options.kv_cache_dtype)
    if "int4" in sides:
        return ["int8", "int4"]
    if all(each.startswith(("int", "fp8")) for each in sides):
        return ["int4"]
    # A plain FP8 cache has no scales, which may be just enough.
    return ["int8", "fp8_e4m3" if device.fp8 is Encoding.E5M2 else "fp8", "int4"]


def _more_devices(options: EngineOptions, config: ModelConfig) -> Iterator[Change]:
    sizes = [size for size in shards.tensor_sizes(config) if size > options.tensor_parallel_size]
    within_host = [size for size in sizes if size <= 8]
    yield from ({"tensor_parallel_size": size} for size in within_host)
    widest = {"tensor_parallel_size": within_host[-1]} if within_host else {}
    for stages in (2, 4, 8, 16):
        if stages > options.pipeline_parallel_size:
            yield widest | {"pipeline_parallel_size": stages}


def _fewer_adapters(options: EngineOptions, device: Device) -> Iterator[Change]:
    """First in the host's memory, and then in a step."""
    kept = options.max_cpu_loras if device.is_host else None
    for count in sorted({256, 64, 16, 4, 1, options.max_loras}, reverse=True):
        change = {"max_loras": count} if count < options.max_loras else {}
        if change := change | ({"max_cpu_loras": count} if count < (kept or 0) else {}):
            yield change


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
    flags = EngineOptions.flags()
    words = (
        min(flags[name].spellings(name), key=len) + ("" if value is True else f" {value}")
        for name, value in change.items()
    )
    return " ".join(words)
