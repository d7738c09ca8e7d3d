"""The back end's entry point. It imports PyTorch and Triton only once it has checked them."""

import importlib
import os
import re

from octavo.spec.batch import Backend
from octavo.spec.errors import OctavoError, first_line
from octavo.spec.plan import CompiledKernel, Plan
from octavo.spec.rank import Rank

_OLDEST = {"torch": (2, 9), "triton": (3, 6)}
_OLDEST_FOR = {"gfx906": {"triton": (3, 9)}}  # 3.6 cannot compile for it


def create(plan: Plan, rank: Rank) -> Backend:
    _check_packages(None if plan.interpret else plan.device.isa)
    from octavo.backends.gpu.executor import GpuBackend

    if plan.interpret:
        from octavo.backends.gpu.interpreted import Interpreted

        return GpuBackend(plan, rank, Interpreted(plan))
    from octavo.backends.gpu.present import Present

    return GpuBackend(plan, rank, Present(plan, rank.gpu))


def compile_absent(plan: Plan) -> list[CompiledKernel]:
    """Compiles every kernel that the plan would launch. Its GPU need not be here."""
    _check_packages(plan.device.isa)
    from octavo.backends.gpu.absent import compile_kernels

    return compile_kernels(plan)


def _check_packages(target: str | None) -> None:
    # --interpret does this variable's job, and with it nothing could be compiled.
    os.environ.pop("TRITON_INTERPRET", None)
    for package, oldest in (_OLDEST | _OLDEST_FOR.get(target or "", {})).items():
        try:
            version = importlib.import_module(package).__version__
        except (ImportError, OSError) as error:  # the second from a library that does not load
            problem = f"it cannot be imported ({first_line(error)})"
        else:
            if tuple(map(int, re.findall(r"\d+", version)[:2])) >= oldest:
                continue
            problem = f"{version} is installed"
        raise OctavoError(
            f"the GPU back end needs {package} {oldest[0]}.{oldest[1]} or newer, but {problem}. "
            f'Run: pip install "octavo[gpu]" "{package}>={oldest[0]}.{oldest[1]}"'
        )
    triton = importlib.import_module("triton")
    if target and not isinstance(triton.language.sum, triton.JITFunction):
        raise OctavoError("Triton was imported with TRITON_INTERPRET set. Unset it.")
