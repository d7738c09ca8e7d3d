"""Fits one set of options to a device, or says by how much they miss."""

from dataclasses import replace

from octavo.planning import formats, shards, tiers, weights
from octavo.planning.budget import Budget, last_true
from octavo.spec.config import ModelConfig
from octavo.spec.devices import Device
from octavo.spec.errors import OctavoError
from octavo.spec.options import LONGEST_THAT_FITS, EngineOptions
from octavo.spec.plan import Plan, format_bytes

_SHORTEST = 2  # a token of prompt and one of answer
_LABELS = {"working": "working space", "draft": "draft model"}


class NoRoomError(OctavoError):
    """The setup does not fit. `length` is the shortest sequence that it would have to hold."""

    def __init__(self, message: str, budget: Budget, length: int) -> None:
        super().__init__(message)
        self.budget = budget
        self.length = length


def fit(options: EngineOptions, config: ModelConfig, device: Device) -> Plan:
    shards.check_ranks(options, device)
    if options.interpret and device.is_host:
        raise OctavoError(
            f"--interpret runs a chip's kernels on the CPU, and the device is {device.name}. "
            "Pass one, such as --device h100 or tpu-v6e, or leave --interpret out."
        )
    tiers.check_options(options, config, device)
    if config.encoder:
        options = replace(options, enable_prefix_caching=False, enable_chunked_prefill=False)
    config = replace(config, quantization=weights.quantization(options, config))
    dtype = weights.weights_dtype(options.dtype, config, device)
    cache = formats.cache_format(options, config, dtype, device)
    budget = Budget(options, config, device, dtype, cache.format)

    def holds(length: int) -> bool:
        return budget.blocks(length) >= budget.blocks_for(length)

    length = wanted = _wanted_length(options, config)
    if not holds(wanted):
        least = options.fixed_length or min(_SHORTEST, wanted)
        length = last_true(holds, least, wanted)
        if length < least:
            problem = f"{options.model} does not fit: {_shortfall(options, budget, least)}."
            raise NoRoomError(problem, budget, least)

    blocks, warnings = budget.blocks(length), device.warnings + cache.warnings
    if length < wanted and options.max_model_len is None:
        warnings += (
            f"--max-model-len is {length}: the cache holds {budget.longest(blocks):,} tokens, "
            f"fewer than one sequence of {wanted:,}.",
        )
    tiers.check_size(plan := plan_of(budget, blocks, length))
    return replace(plan, kv_reason=cache.reason, warnings=warnings)


def plan_of(budget: Budget, blocks: int, length: int) -> Plan:
    options, config, speculation = budget.options, budget.config, budget.speculation
    usage = max(usages := budget.usages(blocks, length), key=sum)
    stage = usages.index(usage)
    tokens, seqs = budget.step_size(length)
    plan = Plan(
        config=config,
        device=budget.device,
        dtype=budget.dtype,
        kv_format=budget.format,
        groups=budget.groups,
        block_size=budget.block_size,
        blocks=blocks,
        block_bytes=budget.stage_block_bytes[stage],
        kv_bits=budget.bits(length),
        states=budget.states(blocks, stage),
        max_model_len=length,
        max_num_seqs=seqs,
        max_num_batched_tokens=tokens,
        prefix_caching=options.enable_prefix_caching,
        chunked_prefill=options.enable_chunked_prefill,
        by_priority=options.scheduling_policy == "priority",
        tensor_parallel=options.tensor_parallel_size,
        pipeline_parallel=options.pipeline_parallel_size,
        weights_bytes=usage.weights,
        adapters_bytes=budget.adapters_bytes[stage],
        working_bytes=usage.working,
        runtime_bytes=usage.runtime,
        request_bytes=budget.request_bytes(usage),
        tiles=budget.tiles,
        interpret=options.interpret,
        offload_bytes=tiers.offload_bytes(options, budget.device),
        disk_bytes=tiers.disk_bytes(options),
        eager=options.enforce_eager,
        encodes=bool(config.pooler or (speculation and speculation.method == "mtp")),
        speculation=speculation,
        draft_tokens=budget.draft_tokens,
    )
    if not budget.draft:
        return plan
    draft = plan_of(budget.draft, *budget.draft.drafting(plan.cache_tokens, length))
    runtime = 0 if budget.draft_shares_runtime else draft.runtime_bytes
    draft = replace(draft, runtime_bytes=runtime, encodes=plan.encodes, draft_tokens=1)
    return replace(plan, draft=draft)


def _wanted_length(options: EngineOptions, config: ModelConfig) -> int:
    asked, step = options.max_model_len, options.max_num_batched_tokens
    length = options.fixed_length or config.max_length
    if length > config.max_length:
        raise OctavoError(
            f"--max-model-len {length} is more than the {config.max_length} positions that "
            f"{options.model} has. Pass {config.max_length} or less."
        )
    if options.enable_chunked_prefill or step is None or step >= length:
        return length
    if asked == LONGEST_THAT_FITS and step >= _SHORTEST:
        return step
    if config.encoder:
        raise OctavoError(
            f"an encoder's step must hold a whole text of {length} tokens. "
            f"Pass --max-num-batched-tokens {length}, or a smaller --max-model-len."
        )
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
            f"the cache holds {budget.longest(asked):,} tokens, fewer than one sequence of "
            f"{length:,}, which needs {format_bytes(lacking)} more"
        )
    pairs = [(limit, usage) for limit in budget.limits for usage in budget.usages(blocks, length)]
    limit, usage = max(pairs, key=lambda pair: pair[0].excess(pair[1]))
    states = f" and {slots:,} recurrent states" if (slots := budget.slots(blocks)) else ""
    labels = _LABELS | {"cache": f"cache of {max(budget.longest(blocks), length):,} tokens{states}"}
    sizes = {labels.get(field, field): getattr(usage, field) for field in limit.fields}
    parts = (f"{label} {format_bytes(size)}" for label, size in sizes.items() if size)
    each = " on a rank" if options.ranks > 1 else ""
    excess = limit.excess(usage)
    return (
        f"it is {format_bytes(excess)} short{each}.\n"
        f"It needs {format_bytes(limit.size + excess)} ({', '.join(parts)}).\n"
        f"It may take {format_bytes(limit.size)}: {limit.name}"
    )
