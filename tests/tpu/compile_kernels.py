"""Compiles a cache write and the kernel for absent chips. Cases come in, and figures go out."""

import json
import sys
from dataclasses import replace

import jax
import numpy as np
from tpu.rig import plan_for

from octavo.backends.tpu import attention, cache, figures, layout, runtime


def compile_kernel(tiles=None, window=None, **flags):
    plan = plan_for(**flags)
    plan = replace(plan, tiles=plan.tiles._replace(**tiles or {}))
    chip = jax.sharding.SingleDeviceSharding(*runtime.absent_devices(plan))
    config, (tokens, seqs) = plan.config, layout.buckets(plan)[-1]
    pages = tuple(cache.page_of(plan, each) for each in plan.kv_format.layers[0])

    def shape(*sizes, dtype=np.int32):
        return jax.ShapeDtypeStruct(sizes, dtype, sharding=chip)

    def layer(stores, static, q, k, slots, segments):
        held = cache.write(cache.LayerCache(stores, pages, slots[:2], static), slots, slots, k, -k)
        return held.stores, attention.attend(plan, q, held, segments, 0.1, window)

    table = seqs * -(-plan.max_model_len // plan.block_size)
    lowered = jax.jit(layer, donate_argnums=0).lower(
        jax.tree.map(lambda each: shape(*each.shape), cache.shapes(plan)),
        shape(2, config.kv_heads, dtype=np.float32),
        shape(tokens, config.heads, config.head_size, dtype=np.float32),
        shape(tokens, config.kv_heads, config.head_size, dtype=np.float32),
        shape(tokens),
        attention.Segments(shape(seqs + 1), shape(seqs), shape(table)),
    )
    try:
        found = figures.measure("kernel", lowered.compile())._asdict()
    except jax.errors.JaxRuntimeError as error:
        return {"error": str(error)}
    bound = layout.vmem_bytes(config, plan.kv_format, plan.block_size, plan.tiles, plan.device)
    return found | {"bound_bytes": bound, "cache_bytes": plan.cache_bytes}


if __name__ == "__main__":
    json.dump([compile_kernel(**each) for each in json.load(sys.stdin)], sys.stdout)
