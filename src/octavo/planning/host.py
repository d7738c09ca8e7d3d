"""What this machine offers: the impure inputs of planning."""

import os
from dataclasses import replace

from octavo.spec import values
from octavo.spec.errors import OctavoError
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Device


def probe(options: EngineOptions) -> Device:
    backend = "reference" if options.device == "reference" else "cpu"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return Device(backend, backend, memory, options.cpu_threads or cores or 1, options.cpu_isa)


def with_environment(options: EngineOptions) -> EngineOptions:
    """Applies the variable with which vLLM scripts size a CPU's cache, in GiB."""
    space = os.environ.get("VLLM_CPU_KVCACHE_SPACE", "").strip()
    if space in ("", "0") or options.kv_cache_memory_bytes:
        return options
    try:
        size = values.positive(2**20)(space) * 2**30
    except ValueError as error:
        raise OctavoError(f"VLLM_CPU_KVCACHE_SPACE {error}") from None
    return replace(options, kv_cache_memory_bytes=max(int(size), 1))
