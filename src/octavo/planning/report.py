"""A plan in words: for the log, and for `octavo plan`."""

from collections import Counter
from typing import Any

from octavo.console import log
from octavo.graph.sharding import weight_table
from octavo.planning import tiers
from octavo.planning.overheads import server_bytes
from octavo.spec.config import ModelConfig
from octavo.spec.devices import Device
from octavo.spec.formats import CACHE_DTYPES, FIRST_TOKENS
from octavo.spec.options import EngineOptions
from octavo.spec.plan import CompiledKernel, Plan, format_bytes
from octavo.spec.pooling import EMBED, TOKEN_EMBED, Pooler

_BAR = 60
_NAME = max(map(len, CACHE_DTYPES))
_PARTS = (  # the key, its label and its mark in the bar
    ("weights_bytes", "weights", "#"),
    ("kv_cache_bytes", "cache", "="),
    ("working_bytes", "working space", "+"),
    ("runtime_bytes", "runtime", "~"),
    ("draft_bytes", "draft model", "%"),
    ("reserve_bytes", "reserve", "."),
)


def log_notices(options: EngineOptions, plan: Plan) -> None:
    ignored = ["--enforce-eager"] * (plan.eager and plan.device.backend != "gpu")
    ignored += ["--kv-offloading-size"] * bool(options.kv_offloading_size and plan.device.is_host)
    if ignored := [*ignored, *options.ignored]:
        log.info("Without effect here: %s", ", ".join(ignored))
    for note in plan.config.quantization.notes if plan.config.quantization else ():
        log.info("%s", note)
    for warning in plan.warnings:
        log.warning("%s", warning)


def describe_memory(device: Device) -> str:
    words = format_bytes(device.memory_bytes) + (f" by {device.limit}" if device.limit else "")
    return (
        words if device.free_bytes is None else f"{words}, {format_bytes(device.free_bytes)} free"
    )


def describe_peak(plan: Plan) -> str:
    words = format_bytes(plan.peak_bytes) + " on the fullest rank" * (plan.ranks > 1)
    server = server_bytes(plan)
    return f"{words} (a server adds up to {format_bytes(server)})" if server else words


def describe_pooler(pooler: Pooler) -> str:
    if {EMBED, TOKEN_EMBED} & set(pooler.tasks):
        result, activation = f"{pooler.dimensions or pooler.width:,} dimensions", "normalized"
    else:
        result = f"{pooler.width:,} classes" if pooler.width > 1 else "one score"
        activation = "sigmoid" if pooler.sigmoid else "softmax"
    activation = activation if pooler.use_activation else "raw"
    return f"{pooler.type.value}, {result}, {activation}; for {' and '.join(pooler.tasks)}"


def render(plan: Plan, summary: dict[str, Any]) -> str:
    device = plan.device
    where = f"{device.name} ({describe_memory(device)})"
    if device.is_host:
        where += f", {device.threads} thread{'s' * (device.threads > 1)}"
    if plan.ranks > 1:
        where += f", {plan.ranks} ranks (-tp {plan.tensor_parallel} -pp {plan.pipeline_parallel})"
    lines = [
        f"{summary['model']} fits {where}",
        "",
        f"Weights   {_quantized(plan.config)}{plan.dtype.value}",
        *_experts(summary),
        *_adapters(summary),
        *_drafts(plan),
        *([f"Pooling   {describe_pooler(pooler)}"] if (pooler := plan.config.pooler) else []),
        *_cache(plan, summary),
        *([f"Tiers     {tiers.describe(summary['tiers'])}"] if summary["tiers"] else []),
        f"Step      up to {plan.max_num_batched_tokens:,} tokens, {plan.most_running:,} sequences",
        *_tiles(plan),
        f"Peak      {describe_peak(plan)}",
        "",
        *_bar(summary),
    ]
    if summary["formats"]:
        lines += ["", f"  {'format':{_NAME}}{'tokens':>11}  sequences of {plan.max_model_len:,}"]
    for each in summary["formats"]:
        name, tokens = each["kv_cache_dtype"], each["kv_cache_tokens"]
        mark = "*" if name == summary["kv_cache_dtype"] else " "
        room = f"{each['max_concurrency']:,.1f}"
        if each["max_model_len"] < plan.max_model_len:
            room = "does not fit"
        label = name if len(name) <= _NAME else "as above"
        lines.append(f"{mark} {label:{_NAME}}{tokens:11,}  {room}")
    if "compiled" in summary:
        lines += ["", *_compiled(plan, summary["compiled"])]
    return "\n".join(lines)


def kernel_table(kernels: list[CompiledKernel]) -> list[str]:
    rows = [("compiled", "shared memory", "registers", "spilled")]
    for name, shared, limit, registers, spilled, _ in kernels:
        memory = f"{format_bytes(shared)} of {format_bytes(limit)}"
        rows.append((name, memory, str(registers), format_bytes(spilled)))
    lines = ["", *("  {:38}{:>20}{:>11}{:>9}".format(*row) for row in rows)] if kernels else []
    return lines + [f"  {each.name}: {note}" for each in kernels for note in each.notes]


def _cache(plan: Plan, summary: dict[str, Any]) -> list[str]:
    if plan.config.encoder:
        return [
            "KV cache  none: an encoder only has scratch room for one layer's keys and values",
            f"Length    up to {plan.max_model_len:,} tokens",
        ]
    return [
        f"KV cache  {plan.kv_format} ({plan.kv_reason})",
        f"Bits      {plan.kv_bits:.2f} a value in a sequence of {plan.max_model_len:,}, "
        "everything counted",
        f"Capacity  {plan.cache_tokens:,} tokens: {summary['max_concurrency']:,.1f} sequences of "
        f"{plan.max_model_len:,}",
        *_groups(summary["kv_cache_groups"]),
        *_sharing(plan.config),
        *_latents(plan.config),
        *_states(summary["state_group"], plan.ranks),
    ]


def _adapters(summary: dict[str, Any]) -> list[str]:
    size = format_bytes(summary["adapters_bytes"])
    return [f"Adapters  {size} of the weights: {summary['adapters']}"] * bool(summary["adapters"])


def _drafts(plan: Plan) -> list[str]:
    if plan.speculation is None:
        return []
    line = f"Drafts    {plan.speculation.method}, up to {plan.draft_tokens} tokens"
    if draft := plan.draft:
        weights, cache = map(format_bytes, (draft.weights_bytes, draft.cache_bytes))
        line += f"; its weights take {weights} and its cache {cache}"
    return [line]


def _experts(summary: dict[str, Any]) -> list[str]:
    if not summary["experts"]:
        return []
    used, total = (summary[key] / 1e9 for key in ("active_parameters", "parameters"))
    chosen = f"{summary['experts_per_token']} of {summary['experts']} for a token"
    return [f"Experts   {chosen}: {used:,.1f}B of {total:,.1f}B parameters, all in memory"]


def _quantized(config: ModelConfig) -> str:
    """With the widths that are kept, the commonest first."""
    counts: Counter[int] = Counter()
    for weight in weight_table(config):
        if weight.format:
            counts[weight.format.codes.bits] += weight.size * weight.depth
    widths = " and ".join(str(bits) for bits, _ in counts.most_common())
    scheme = config.quantization
    return f"{scheme.method}, {widths} bits; the rest in " if scheme and counts else ""


def _sharing(config: ModelConfig) -> list[str]:
    count = len(config.graph.attentions) - len(config.specs)
    return [f"Shared    {count} of the layers read another's cache"] if count else []


def _latents(config: ModelConfig) -> list[str]:
    sizes = {sum(spec.sizes) for spec in config.specs.values() if spec.rope_size}
    return [f"Latents   {size:,} values a token and layer, on every rank" for size in sizes]


def _states(group: dict[str, Any] | None, ranks: int) -> list[str]:
    if group is None:
        return []
    size = format_bytes(group["bytes_per_sequence"])
    return [
        f"States    {len(group['layers'])} of the layers keep a state in {group['dtype']}: "
        f"{size} a sequence{' on the fullest rank' * (ranks > 1)}",
        f"          {group['slots']:,} slots: up to {group['max_running']:,} for running "
        "sequences, the rest for snapshots",
    ]


def _groups(groups: list[dict[str, Any]]) -> list[str]:
    lines: list[str] = []
    for window, copies in dict.fromkeys((each["window"], each["copies"]) for each in groups):
        same = [each for each in groups if (each["window"], each["copies"]) == (window, copies)]
        layers = sum(len(each["layers"]) for each in same)
        size = format_bytes(sum(each["bytes_per_sequence"] for each in same))
        kept = f"a window of {window:,}" if window else "every token"
        kept = f"the first {FIRST_TOKENS} and latest {window} in 8 bits too" if copies else kept
        label = "" if lines else "Groups"
        lines.append(f"{label:10}{layers} of the layers keep {kept}: {size} a sequence")
    return lines if any(each["window"] for each in groups) else []


def _tiles(plan: Plan) -> list[str]:
    if plan.tiles is None:
        return []
    queries, pages, heads, limit = plan.tiles
    shape = f"{queries} tokens x {pages} blocks of {plan.block_size} x {heads} KV heads"
    return [f"Tiles     {shape}, within {format_bytes(limit)} on the chip"]


def _compiled(plan: Plan, programs: list[dict[str, Any]]) -> list[str]:
    lines = [f"  {'compiled':38}{'on the chip':>20}  on the device, of the planned peak"]
    for each in programs:
        chip = " of ".join(format_bytes(each[f"on_chip_{k}"]) for k in ("bytes", "limit_bytes"))
        device = f"{format_bytes(each['device_bytes'])} of {format_bytes(plan.peak_bytes)}"
        lines.append(f"  {each['name']:38}{chip:>20}  {device}")
    return lines


def _bar(summary: dict[str, Any]) -> list[str]:
    bar, legend, reached = "", [], 0
    for key, label, mark in _PARTS:
        if key == "draft_bytes" and not summary[key]:
            continue
        reached += summary[key]
        bar = bar.ljust(round(_BAR * reached / summary["memory_bytes"]), mark)
        estimate = "  (estimate)" * (key in summary["estimates"])
        label = "scratch" if label == "cache" and not summary["has_kv_cache"] else label
        legend.append(f"{mark} {label:14}{format_bytes(summary[key]):>13}{estimate}")
    return [f"[{bar}]", *legend]
