"""A plan as data for scripts: what `octavo plan --json` prints."""

import math
from typing import Any

from octavo.graph.sharding import weight_table
from octavo.planning import adapters, tiers
from octavo.planning.inputs import Inputs
from octavo.planning.overheads import server_bytes
from octavo.planning.suggestions import at_any_length
from octavo.spec.cache import CacheGroup
from octavo.spec.config import ModelConfig
from octavo.spec.formats import CACHE_DTYPES, Encoding, layer_of
from octavo.spec.ops import Experts
from octavo.spec.plan import Plan
from octavo.spec.pooling import Pooler


def summarize(inputs: Inputs, plan: Plan) -> dict[str, Any]:
    device, scheme = plan.device, plan.config.quantization
    memory = device.memory_bytes // (plan.ranks if device.is_host else 1)
    return {
        "model": inputs.options.model,
        "device": device.name,
        "tensor_parallel_size": plan.tensor_parallel,
        "pipeline_parallel_size": plan.pipeline_parallel,
        "threads": device.threads if device.is_host else None,
        "dtype": plan.dtype.value,
        "quantization": scheme.method if scheme else None,
        **_parameters(plan.config),
        "pooler": _pooler(plan.config.pooler),
        "adapters": adapters.describe(*inputs[:2]) if plan.config.adapter_slots else None,
        "speculation": _speculation(plan),
        "has_kv_cache": not plan.config.encoder,
        **_capacity(plan, plan.max_model_len),
        "kv_cache_dtype_reason": plan.kv_reason,
        "block_size": plan.block_size,
        "kv_cache_groups": [_group(plan, group) for group in plan.groups],
        "state_group": _state_group(plan),
        "tiers": tiers.summarize(inputs.options, plan),
        "tiles": plan.tiles._asdict() if plan.tiles else None,
        "max_num_seqs": plan.max_num_seqs,
        "max_num_batched_tokens": plan.max_num_batched_tokens,
        "memory_bytes": memory,
        "memory_limit": device.limit or None,
        "weights_bytes": plan.weights_bytes,
        "adapters_bytes": plan.adapters_bytes,
        "kv_cache_bytes": plan.cache_bytes,
        "working_bytes": plan.working_bytes,
        "runtime_bytes": plan.runtime_bytes,
        "draft_bytes": plan.draft.peak_bytes if plan.draft else 0,
        "peak_bytes": plan.peak_bytes,
        "reserve_bytes": memory - plan.peak_bytes,
        "server_bytes": server_bytes(plan),
        "request_bytes": plan.request_bytes,
        "estimates": ["working_bytes", "runtime_bytes"],
        "formats": [] if plan.config.encoder else _formats(inputs, plan),
        "warnings": list(plan.warnings),
    }


def _capacity(plan: Plan, length: int) -> dict[str, Any]:
    most = plan.states.sequences if plan.states else math.inf
    return {
        "kv_cache_dtype": str(plan.kv_format),
        "kv_cache_tokens": plan.cache_tokens,
        "kv_cache_bits": plan.kv_bits,
        "max_model_len": plan.max_model_len,
        "max_concurrency": min(plan.cache_tokens / length, most),
    }


def _formats(inputs: Inputs, plan: Plan) -> list[dict[str, Any]]:
    """What each format would hold, with concurrency at the plan's own length."""
    rows, unmixed = [], {"kv_cache_dtype_skip_layers": (), "kv_cache_profile": None}
    for name in (*CACHE_DTYPES, *["fp8"] * (plan.device.fp8 is Encoding.E4M3FNUZ)):
        if other := at_any_length(inputs, kv_cache_dtype=name, **unmixed):
            rows.append(_capacity(other, plan.max_model_len))
        else:
            resolved = plan.device.fp8.value if name == "fp8" else name
            rows.append(dict.fromkeys(_capacity(plan, 1), 0) | {"kv_cache_dtype": resolved})
    own = _capacity(plan, plan.max_model_len)
    listed = any(row["kv_cache_dtype"] == own["kv_cache_dtype"] for row in rows)
    return rows if listed else [*rows, own]


def _parameters(config: ModelConfig) -> dict[str, Any]:
    table = weight_table(config)
    mixture = next((node.op for node in config.graph if isinstance(node.op, Experts)), None)
    top = mixture.top if mixture else 1
    return {
        "parameters": sum(each.size * each.depth for each in table),
        "active_parameters": sum(each.size * min(each.depth, top) for each in table),
        "experts": mixture.up.experts if mixture else None,
        "experts_per_token": top if mixture else None,
    }


def _pooler(pooler: Pooler | None) -> dict[str, Any] | None:
    if pooler is None:
        return None
    return {
        "pooling_type": pooler.type.value,
        "tasks": list(pooler.tasks),
        "width": pooler.dimensions or pooler.width,
        "use_activation": pooler.use_activation,
    }


def _speculation(plan: Plan) -> dict[str, Any] | None:
    keys = ("method", "num_speculative_tokens", "model")
    return plan.speculation and {key: getattr(plan.speculation, key) for key in keys}


def _group(plan: Plan, group: CacheGroup) -> dict[str, Any]:
    return {
        "window": group.window,
        "layers": [layer_of(each) for each in group.layers],
        "copies": group.fine,
        "bytes_per_sequence": group.blocks(plan.max_model_len, 1, plan.block_size)
        * plan.block_bytes,
    }


def _state_group(plan: Plan) -> dict[str, Any] | None:
    return plan.states and {
        "layers": list(plan.states.layers),
        "dtype": plan.states.dtype.value,
        "bytes_per_sequence": plan.states.slot_bytes,
        "slots": plan.states.slots,
        "max_running": plan.most_running,
    }
