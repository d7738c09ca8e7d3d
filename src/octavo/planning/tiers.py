"""What the tiers need of a plan: their refusals, the host's memory, and their words."""

from typing import Any

from octavo.kv_cache.tiers import FETCH_BYTES, QUEUE_BYTES, entry_sizes
from octavo.spec.config import ModelConfig
from octavo.spec.devices import GIB, MIB, Device
from octavo.spec.errors import OctavoError
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan, format_bytes

_MOST_KNOWN = 2**20  # entries on disk that an engine has the names of
_NAME_BYTES = 200  # that each of those takes
_LEAST_ENTRIES = 4  # the store takes none of more than a quarter of its size
_STORE_BYTES = 8 * MIB  # SQLite, with its cache of pages


def offload_bytes(options: EngineOptions, device: Device) -> int:
    """0 on a CPU, whose cache is host memory already. A launch line for GPUs still runs."""
    return 0 if device.is_host else int((options.kv_offloading_size or 0) * GIB)


def disk_bytes(options: EngineOptions) -> int:
    return options.kv_cache_dir_size if options.kv_cache_dir else 0


def check_options(options: EngineOptions, config: ModelConfig, device: Device) -> None:
    if options.kv_cache_dir_size != EngineOptions.kv_cache_dir_size and not options.kv_cache_dir:
        raise OctavoError("--kv-cache-dir-size bounds a folder. Name one with --kv-cache-dir.")
    if not (options.kv_cache_dir or offload_bytes(options, device)):
        return
    flag = "--kv-cache-dir" if options.kv_cache_dir else "--kv-offloading-size"
    if config.encoder:
        raise OctavoError(f"{options.model} is an encoder, and has no KV cache. Leave {flag} out.")
    if not options.enable_prefix_caching:
        raise OctavoError(
            f"{flag} keeps blocks for prefix hits, which are off. Pass --enable-prefix-caching, "
            f"or leave {flag} out."
        )


def check_size(plan: Plan) -> None:
    if 0 < plan.disk_bytes < (least := _LEAST_ENTRIES * max(entry_sizes(plan)) + MIB // 4):
        raise OctavoError(
            f"--kv-cache-dir-size is {format_bytes(plan.disk_bytes)}, too little for this model's "
            f"blocks. Pass {-(-least // MIB)}M at the very least."
        )


def check_host(plan: Plan, free: int) -> None:
    """For an accelerator, whose budget knows nothing of the host's memory."""
    if plan.offload_bytes and (excess := host_bytes(plan) - free) > 0:
        most = max(plan.offload_bytes - excess, 0) * 10 // GIB / 10
        raise OctavoError(
            f"--kv-offloading-size needs {format_bytes(host_bytes(plan))} of the host's memory, "
            f"and {format_bytes(free)} are free. Pass {most:g} or less."
        )


def most_known(size: int, block_bytes: int) -> int:
    return min(size // max(block_bytes, 1), _MOST_KNOWN)


def disk_overhead(size: int, block_bytes: int, largest: int) -> int:
    """Of the host's memory: the names, and what is on its way to the disk and back."""
    in_transit = QUEUE_BYTES + min(FETCH_BYTES, size) + 4 * largest  # each may have one more
    return size and _STORE_BYTES + in_transit + _NAME_BYTES * most_known(size, block_bytes)


def host_bytes(plan: Plan) -> int:
    largest = max(entry_sizes(plan))
    return plan.offload_bytes + disk_overhead(plan.disk_bytes, plan.block_bytes, largest)


def summarize(options: EngineOptions, plan: Plan) -> dict[str, Any] | None:
    if not (plan.offload_bytes or plan.disk_bytes):
        return None
    return {
        "offloading_bytes": plan.offload_bytes,
        "offloading_tokens": _tokens(plan, plan.offload_bytes),
        "dir": options.kv_cache_dir,
        "dir_bytes": plan.disk_bytes,
        "dir_tokens": _tokens(plan, plan.disk_bytes),
        "host_bytes": host_bytes(plan),
    }


def describe(summary: dict[str, Any]) -> str:
    places = {"offloading": "host memory", "dir": summary["dir"]}
    parts = (
        f"up to {summary[f'{tier}_tokens']:,} tokens in {format_bytes(size)} of {place}"
        for tier, place in places.items()
        if (size := summary[f"{tier}_bytes"])
    )
    return f"{', and '.join(parts)}; they take {format_bytes(summary['host_bytes'])} of the host"


def _tokens(plan: Plan, size: int) -> int:
    """Of long prompts, whose windows and snapshots hardly count."""
    full = sum(group.window is None for group in plan.groups)
    groups = full or sum(not group.fine for group in plan.groups)
    return size // (entry_sizes(plan)[0] * groups) * plan.block_size
