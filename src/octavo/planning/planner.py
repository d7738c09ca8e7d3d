"""The pure function that makes a `Plan`."""

import importlib

from octavo import models
from octavo.spec.config import ModelConfig
from octavo.spec.errors import OctavoError
from octavo.spec.formats import Encoding, KVFormat
from octavo.spec.options import LONGEST_THAT_FITS, EngineOptions
from octavo.spec.plan import Device, Plan, format_bytes

_DEFAULT_CACHE_BYTES = 4 * 2**30


def make_plan(options: EngineOptions, config: ModelConfig, device: Device) -> Plan:
    layout = importlib.import_module(f"octavo.backends.{device.backend}.layout")
    dtype = _weights_dtype(options.dtype, config)
    kv_format = KVFormat.uniform(_cache_encoding(options.kv_cache_dtype, dtype), config.layers)
    block_size = layout.block_size(options.block_size)
    block_bytes = sum(layout.block_bytes(config, each, block_size) for each in kv_format.layers)
    length = _wanted_length(options, config)
    budget = _token_budget(options, length)
    seqs = min(options.max_num_seqs or 128, budget)
    weights = layout.weights_bytes(models.family_of(config).weights(config), dtype)
    working = layout.working_bytes(config, budget, seqs)

    def capacity(size: int) -> int:
        return size // block_bytes - 1  # less the null block

    room = device.memory_bytes - weights - working
    if options.num_gpu_blocks_override:
        blocks = options.num_gpu_blocks_override
    elif options.kv_cache_memory_bytes:
        blocks = capacity(options.kv_cache_memory_bytes)
    elif options.gpu_memory_utilization:
        blocks = capacity(room - int((1 - options.gpu_memory_utilization) * device.memory_bytes))
    else:
        blocks = max(capacity(_DEFAULT_CACHE_BYTES), -(-length // block_size))
        blocks = min(blocks, capacity(min(room, device.memory_bytes // 2)))
    if blocks < 1 or blocks > capacity(room):
        raise OctavoError(
            f"weights ({format_bytes(weights)}), working space ({format_bytes(working)}) and a "
            f"cache of {format_bytes((max(blocks, 1) + 1) * block_bytes)} do not fit the memory "
            f"allowed, of {format_bytes(device.memory_bytes)}. Change --kv-cache-memory-bytes or "
            "--gpu-memory-utilization, or use a smaller model."
        )

    warnings = []
    if (tokens := blocks * block_size) < length:
        shortfall = f"the cache holds {tokens:,} tokens, fewer than one sequence of {length:,}"
        if options.max_model_len not in (None, LONGEST_THAT_FITS):
            raise OctavoError(f"{shortfall}. Pass --max-model-len {tokens}, or a larger cache.")
        if options.max_model_len is None:
            warnings.append(f"--max-model-len is {tokens}: {shortfall}.")
        length = tokens
    return Plan(
        config=config,
        device=device,
        dtype=dtype,
        kv_format=kv_format,
        block_size=block_size,
        blocks=blocks,
        block_bytes=block_bytes,
        max_model_len=length,
        max_num_seqs=seqs,
        max_num_batched_tokens=budget,
        prefix_caching=options.enable_prefix_caching,
        chunked_prefill=options.enable_chunked_prefill,
        by_priority=options.scheduling_policy == "priority",
        weights_bytes=weights,
        working_bytes=working,
        warnings=tuple(warnings),
    )


def _weights_dtype(name: str, config: ModelConfig) -> Encoding:
    if name != "auto":
        return Encoding(name)
    return Encoding.BFLOAT16 if config.stored_dtype is Encoding.FLOAT32 else config.stored_dtype


def _cache_encoding(name: str, dtype: Encoding) -> Encoding:
    return {"auto": dtype, "fp8": Encoding.E4M3}.get(name) or Encoding(name)


def _wanted_length(options: EngineOptions, config: ModelConfig) -> int:
    length = options.max_model_len
    if length is None or length == LONGEST_THAT_FITS:
        return config.max_length
    if length > config.max_length:
        raise OctavoError(
            f"--max-model-len {length} is more than the {config.max_length} positions that "
            f"{options.model} has. Pass {config.max_length} or less."
        )
    return length


def _token_budget(options: EngineOptions, length: int) -> int:
    budget = options.max_num_batched_tokens
    if options.enable_chunked_prefill:
        return budget or 2048
    if budget and budget < length:
        raise OctavoError(
            f"without chunked prefill a step must hold a whole sequence of {length} tokens. "
            f"Pass --max-num-batched-tokens {length}, or --enable-chunked-prefill."
        )
    return budget or max(length, 2048)
