"""Reads memory figures off compiled programs."""

import re
from typing import Any

from jax.errors import JaxRuntimeError

from octavo.backends.tpu import attention
from octavo.backends.tpu.step import Programs
from octavo.console import progress
from octavo.spec.errors import OctavoError, first_line
from octavo.spec.plan import Compiled, Plan

_VMEM = r'"%s":\[\{"memory_space":"1","offset":"\d+","size":"(\d+)"'


def measure_steps(plan: Plan, devices: list[Any]) -> list[Compiled]:
    programs = Programs(plan, devices)
    buckets, found = sorted({programs.buckets[0], programs.buckets[-1]}), []
    with progress(f"Compiling for {plan.device.name}", len(buckets)) as advance:
        for bucket in buckets:
            name = f"step of {bucket.tokens} tokens, {bucket.requests} requests"
            try:
                found.append(measure(name, programs.step(bucket)))
            except JaxRuntimeError as error:
                raise OctavoError(
                    f"the compiler for {plan.device.name} refused the {name}: {first_line(error)}. "
                    "Try a lower --gpu-memory-utilization or --max-num-batched-tokens."
                ) from None
            advance(1)
    return found


def measure(name: str, program: Any) -> Compiled:
    """On the chip, the figures are the attention kernel's."""
    lines = program.as_text().splitlines()
    kernels = "".join(x for x in lines if "tpu_custom_call" in x and attention.NAME in x)
    used, limit = (
        max(map(int, re.findall(_VMEM % key, kernels)))
        for key in ("used_scoped_memory_configs", "scoped_memory_configs")
    )
    memory = program.memory_analysis()
    temporary, aliased = memory.temp_size_in_bytes, memory.alias_size_in_bytes
    total = memory.argument_size_in_bytes + memory.output_size_in_bytes - aliased + temporary
    total += memory.generated_code_size_in_bytes
    return Compiled(name, used, limit, total, temporary, aliased)
