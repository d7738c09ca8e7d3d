"""From options to a plan that can run on this machine."""

from contextlib import suppress
from dataclasses import replace

from octavo.checkpoint.source import Source
from octavo.console import log
from octavo.planning import accelerators, host, report, tiers
from octavo.planning.inputs import Inputs, gather
from octavo.planning.planner import make_plan
from octavo.spec.devices import CHIPS
from octavo.spec.errors import OctavoError
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan


def prepare(options: EngineOptions) -> tuple[Source, Plan]:
    """Options that cannot work are refused here, before the weights load."""
    source, inputs = gather(options)
    plan = make_plan(*inputs)
    if options.device in CHIPS and not options.interpret:
        raise OctavoError(
            f"--device {options.device} stands for a chip that need not be here. Pass --device "
            f"{_present(plan)} to run on this machine's, or add --interpret to run its kernels on "
            "the CPU."
        )
    _check_gpus(options, plan)
    if plan.offload_bytes:
        tiers.check_host(plan, host.cpu().free_bytes or 0)
    report.log_notices(options, plan)
    _advise_ranks(inputs, plan)
    return source, plan


def _advise_ranks(inputs: Inputs, plan: Plan) -> None:
    """One process reads most of its weights from other NUMA nodes, and a rank from its own."""
    if plan.device.backend != "cpu" or plan.ranks > 1 or inputs.options.uses_ray:
        return
    nodes = host.physical_cores()
    if len(nodes) == 1 or plan.device.threads <= max(nodes):
        return
    advice = "Start it under `numactl --interleave=all` to spread the weights over them"
    for size in (each for each in range(2, len(nodes) + 1) if len(nodes) % each == 0):
        with suppress(OctavoError):  # the largest that the model can be cut for, and that fits
            make_plan(*inputs._replace(options=replace(inputs.options, tensor_parallel_size=size)))
            advice = f"Pass -tp {size} to keep each rank's weights beside its cores"
    log.info("The threads span %d NUMA nodes. %s.", len(nodes), advice)


def _check_gpus(options: EngineOptions, plan: Plan) -> None:
    here = not options.uses_ray and not plan.interpret
    if here and plan.device.backend == "gpu" and plan.ranks > 1:
        found = len(accelerators.FINDERS[_present(plan)](host.ROOT))
        if found < plan.ranks:
            raise OctavoError(
                f"-tp {plan.tensor_parallel} -pp {plan.pipeline_parallel} needs {plan.ranks} GPUs, "
                f"and this process may use {found}. Lower the sizes, or pass "
                "--distributed-executor-backend ray to use a cluster."
            )


def _present(plan: Plan) -> str:
    if plan.device.backend == "tpu":
        return "tpu"
    return "cuda" if plan.device.isa.startswith("sm_") else "rocm"
