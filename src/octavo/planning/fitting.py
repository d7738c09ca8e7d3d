"""Fits one set of options to a device, or says by how much they miss."""

from dataclasses import replace

from octavo.planning import formats
from octavo.planning.budget import Budget, last_true
from octavo.spec.config import ModelConfig
from octavo.spec.devices import Device
from octavo.spec.errors import OctavoError
from octavo.spec.formats import KVFormat
from octavo.spec.options import LONGEST_THAT_FITS, EngineOptions
from octavo.spec.plan import Plan, format_bytes

_SHORTEST = 2  # a token of prompt and one of answer
_LABELS = {"working": "working space"}


class NoRoomError(OctavoError):
    """The setup does not fit. `length` is the shortest sequence that it would have to hold."""

    def __init__(self, message: str, budget: Budget, length: int, cannot_run: str | None) -> None:
        super().__init__(message)
        self.budget = budget
        self.length = length
        self.cannot_run = cannot_run


def fit(options: EngineOptions, config: ModelConfig, device: Device) -> Plan:
    if options.interpret and device.backend != "tpu":
        raise OctavoError(
            f"--interpret runs a TPU's kernels on the CPU, and the device is {device.name}. "
            "Pass a TPU, such as --device tpu-v6e, or leave --interpret out."
        )
    config = replace(config, quantization=formats.quantization(options, config))
    dtype = formats.weights_dtype(options.dtype, config, device)
    cache = formats.cache_encoding(options.kv_cache_dtype, dtype, device)
    budget = Budget(options, config, device, dtype, cache.encoding)
    cannot_run = _cannot_run(options, config, device)

    def holds(length: int) -> bool:
        return budget.blocks(length) >= budget.blocks_for(length)

    length = wanted = _wanted_length(options, config)
    if not holds(wanted):
        fixed = options.max_model_len not in (None, LONGEST_THAT_FITS)
        least = wanted if fixed else min(_SHORTEST, wanted)
        length = last_true(holds, least, wanted)
        if length < least:
            problem = f"{options.model} does not fit: {_shortfall(options, budget, least)}."
            raise NoRoomError(problem, budget, least, cannot_run)

    blocks, warnings = budget.blocks(length), cache.warnings
    if length < wanted and options.max_model_len is None:
        warnings += (
            f"--max-model-len is {length}: the cache holds {blocks * budget.block_size:,} tokens, "
            f"fewer than one sequence of {wanted:,}.",
        )
    usage = max(budget.usages(blocks, length), key=sum)
    tokens, seqs = budget.step_size(length)
    return Plan(
        config=config,
        device=device,
        dtype=dtype,
        kv_format=KVFormat.uniform(cache.encoding, config.layers),
        kv_reason=cache.reason,
        block_size=budget.block_size,
        blocks=blocks,
        block_bytes=usage.cache // (blocks + 1),
        max_model_len=length,
        max_num_seqs=seqs,
        max_num_batched_tokens=tokens,
        prefix_caching=options.enable_prefix_caching,
        chunked_prefill=options.enable_chunked_prefill,
        by_priority=options.scheduling_policy == "priority",
        tensor_parallel=options.tensor_parallel_size,
        pipeline_parallel=options.pipeline_parallel_size,
        weights_bytes=usage.weights,
        working_bytes=usage.working,
        runtime_bytes=usage.runtime,
        warnings=warnings,
        tiles=budget.tiles,
        interpret=options.interpret,
        cannot_run=cannot_run,
    )


def _wanted_length(options: EngineOptions, config: ModelConfig) -> int:
    asked, step = options.max_model_len, options.max_num_batched_tokens
    length = config.max_length if asked is None or asked == LONGEST_THAT_FITS else asked
    if length > config.max_length:
        raise OctavoError(
            f"--max-model-len {length} is more than the {config.max_length} positions that "
            f"{options.model} has. Pass {config.max_length} or less."
        )
    if options.enable_chunked_prefill or step is None or step >= length:
        return length
    if asked == LONGEST_THAT_FITS and step >= _SHORTEST:
        return step
    raise OctavoError(
        f"without chunked prefill a step must hold a whole sequence of {length} tokens. "
        f"Pass --max-num-batched-tokens {length}, or --enable-chunked-prefill."
    )


def _shortfall(options: EngineOptions, budget: Budget, length: int) -> str:
    needed, asked = budget.blocks_for(length), budget.asked_blocks()
    blocks = max(needed, asked or 0)
    if asked is not None and asked < needed and asked <= budget.most_blocks(length):
        lacking = budget.cache_bytes(needed) - budget.cache_bytes(asked)
        return (
            f"the cache holds {asked * budget.block_size:,} tokens, fewer than one sequence of "
            f"{length:,}, which needs {format_bytes(lacking)} more"
        )
    pairs = [(limit, usage) for limit in budget.limits for usage in budget.usages(blocks, length)]
    limit, usage = max(pairs, key=lambda pair: pair[0].excess(pair[1]))
    labels = _LABELS | {"cache": f"cache of {blocks * budget.block_size:,} tokens"}
    parts = (f"{labels.get(f, f)} {format_bytes(getattr(usage, f))}" for f in limit.fields)
    each = " on a rank" if options.tensor_parallel_size * options.pipeline_parallel_size > 1 else ""
    excess = limit.excess(usage)
    return (
        f"it is {format_bytes(excess)} short{each}.\n"
        f"It needs {format_bytes(limit.size + excess)} ({', '.join(parts)}).\n"
        f"It may take {format_bytes(limit.size)}: {limit.name}"
    )


def _cannot_run(options: EngineOptions, config: ModelConfig, device: Device) -> str | None:
    """What can be sized and has no code to run it."""
    lacking = []
    if device.backend == "gpu":
        lacking.append((f"a GPU ({device.name})", "pass --device cpu"))
    if options.tensor_parallel_size > 1 and device.backend != "tpu":
        lacking.append(("tensor parallelism off a TPU", "leave out --tensor-parallel-size"))
    if options.pipeline_parallel_size > 1:
        lacking.append(("pipeline parallelism", "leave out --pipeline-parallel-size"))
    if config.quantization:
        mend = "use the model's 16-bit checkpoint"
        mend += " without --quantization" if options.quantization else ""
        lacking.append((f"quantized weights ({config.quantization.method})", mend))
    if not lacking:
        return None
    features, mends = zip(*lacking, strict=True)
    return (
        f"This release of Octavo can plan but cannot run {_listed(features)}.\n"
        f"To run a model, {_listed(mends)}."
    )


def _listed(items: tuple[str, ...]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))
