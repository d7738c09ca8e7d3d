"""Compiles a cache write and the kernel for absent chips. Cases come in, and figures go out."""

import json
import sys
from dataclasses import replace

import jax
import numpy as np
from tpu.rig import layer_cache, layer_tables, plan_for

from octavo.backends.tpu import attention, cache, figures, layout, packing, runtime, writing


def compile_kernel(tiles=None, window=None, sinks=False, **flags):
    plan = plan_for(**flags)
    plan = replace(plan, tiles=plan.tiles._replace(**tiles or {}))
    chip = jax.sharding.SingleDeviceSharding(*runtime.absent_devices(plan))
    spec, bucket = plan.config.specs[0], layout.buckets(plan)[-1]
    spec = spec._replace(window=window)

    def shape(*sizes, dtype=np.int32):
        return jax.ShapeDtypeStruct(sizes, dtype, sharding=chip)

    def layer(stores, q, k, scores, rows, segments):
        writes, segments = layer_tables(plan, rows.writes, segments)
        held = writing.write(layer_cache(plan, stores), writes, rows.positions, k, -k)
        return held.stores, attention.attend(plan, q, held, segments, spec, scores)

    lowered = jax.jit(layer, donate_argnums=0).lower(
        jax.tree.map(lambda each: shape(*each.shape), cache.shapes(plan)),
        shape(bucket.tokens, spec.heads, spec.head_size, dtype=np.float32),
        shape(bucket.tokens, spec.kv_heads, spec.head_size, dtype=np.float32),
        shape(spec.heads, dtype=np.float32) if sinks else None,
        *jax.tree.map(lambda each: shape(*each.shape), packing.blank_tokens(plan, bucket)),
    )
    try:
        found = figures.measure("kernel", lowered.compile())._asdict()
    except jax.errors.JaxRuntimeError as error:
        return {"error": str(error)}
    bound = layout.vmem_bytes(spec, sum(cache.pages(plan).values(), ()), plan.tiles, plan.device)
    return found | {"bound_bytes": bound, "cache_bytes": plan.cache_bytes}


if __name__ == "__main__":
    json.dump([compile_kernel(**each) for each in json.load(sys.stdin)], sys.stdout)
