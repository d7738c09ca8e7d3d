"""From options to an engine that is ready."""

import time

from octavo.checkpoint.identity import check_profile
from octavo.checkpoint.scales import with_scales
from octavo.checkpoint.source import Source
from octavo.console import log
from octavo.engine.engine import Engine
from octavo.engine.probe import check_cache
from octavo.engine.warmup import warm_up
from octavo.planning import accelerators, host, report
from octavo.planning.inputs import gather
from octavo.planning.planner import make_plan, settle
from octavo.spec.batch import Backend, Remote
from octavo.spec.devices import CHIPS
from octavo.spec.errors import OctavoError
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan, format_bytes
from octavo.workers.launch import launch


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
    report.log_notices(options, plan)
    return source, plan


def _check_gpus(options: EngineOptions, plan: Plan) -> None:
    here = options.distributed_executor_backend == "mp" and not plan.interpret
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


def start_engine(options: EngineOptions, source: Source, plan: Plan) -> Engine:
    began = time.perf_counter()
    backend = launch(options, plan, source)
    if not isinstance(backend, Remote):
        return _finish(options, source, plan, backend, began)
    try:
        engine = _finish(options, source, plan, backend, began)
        backend.ready()
    except BaseException:
        backend.close()
        raise
    return engine


def _finish(
    options: EngineOptions, source: Source, plan: Plan, backend: Backend, began: float
) -> Engine:
    check_profile(options, plan, source)
    each = " a rank" * (plan.ranks > 1)
    plan = settle(options, with_scales(options, plan, source), backend.measure())
    backend.allocate(plan)
    log.info(
        "Loaded %s (%s, %s) on %s in %.1f s",
        source.name,
        plan.dtype.value,
        format_bytes(plan.weights_bytes) + each,
        backend.description,
        time.perf_counter() - began,
    )
    cache = backend.cache_report()
    tokens = (cache.blocks - 1) * plan.block_size
    log.info(
        "KV cache: %s, %s tokens in %s (%.1f sequences of %s)",
        cache.format,
        f"{tokens:,}",
        format_bytes(cache.bytes) + each,
        tokens / plan.max_model_len,
        f"{plan.max_model_len:,}",
    )
    if not plan.interpret:
        warm_up(plan, backend)
        check_cache(options, source, plan, backend)
        memory = report.describe_memory(plan.device)
        log.info("Warmed up. Memory: %s; planned peak %s", memory, report.describe_peak(plan))
    return Engine(plan, backend)
