"""Compiles a cache write and the kernel for absent chips. Cases come in, and figures go out."""

import json
import sys
from dataclasses import replace

import jax
import numpy as np
from tpu.rig import plan_for

from octavo.backends.tpu import attention, cache, figures, layout, runtime
from octavo.backends.tpu.step import Programs


def compile_kernel(tiles=None, window=None, **flags):
    plan = plan_for(**flags)
    plan = replace(plan, tiles=plan.tiles._replace(**tiles or {}))
    programs, config = Programs(plan, runtime.absent_devices(plan)), plan.config
    tokens, seqs = programs.buckets[-1]

    def shape(*sizes, dtype=np.int32):
        return jax.ShapeDtypeStruct(sizes, dtype, sharding=programs.everywhere)

    def layer(pages, q, k, slots, segments):
        pages = cache.write(pages, slots, slots, k, k)
        return pages, attention.attend(plan, q, pages, segments, slots[0], 0.1, window)

    table = seqs * -(-plan.max_model_len // plan.block_size)
    lowered = jax.jit(layer, donate_argnums=0).lower(
        programs.state.cache,
        shape(tokens, config.heads, config.head_size, dtype=np.float32),
        shape(tokens, config.kv_heads, config.head_size, dtype=np.float32),
        shape(tokens),
        attention.Segments(shape(seqs + 1), shape(seqs), shape(table)),
    )
    try:
        found = figures.measure("kernel", lowered.compile())._asdict()
    except jax.errors.JaxRuntimeError as error:
        return {"error": str(error)}
    bound = layout.vmem_bytes(
        config, plan.kv_format.layers[0].k, plan.block_size, plan.tiles, plan.device
    )
    return found | {"bound_bytes": bound, "cache_bytes": plan.cache_bytes}


if __name__ == "__main__":
    json.dump([compile_kernel(**each) for each in json.load(sys.stdin)], sys.stdout)
