"""The back end's entry point. It imports JAX only once `runtime` has checked it and set it up."""

from octavo.backends.tpu import runtime
from octavo.spec.batch import Backend
from octavo.spec.plan import Compiled, Plan
from octavo.spec.rank import Rank


def create(plan: Plan, rank: Rank) -> Backend:
    """The rank is the whole model, which the back end shares among its own devices."""
    devices = runtime.virtual_devices(plan) if plan.interpret else runtime.present_devices(plan)
    runtime.keep_compilations()
    from octavo.backends.tpu.executor import TpuBackend

    backend = TpuBackend(plan, devices)
    if not plan.interpret:
        backend.compile_all()
    return backend


def compile_absent(plan: Plan) -> list[Compiled]:
    """Compiles the smallest and the largest step for the plan's chip, which need not be here."""
    devices = runtime.absent_devices(plan)
    from octavo.backends.tpu.figures import measure_steps

    return measure_steps(plan, devices)
