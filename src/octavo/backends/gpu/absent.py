"""Compiles a plan's kernels for a GPU that need not be here.

The back end runs its steps on tensors that have no memory, and each launch goes down Triton's
usual path as far as compiling. So these are the very kernels that the GPU would be given.
"""

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from octavo.backends.gpu.executor import GpuBackend
from octavo.backends.gpu.runtime import OPTIONS, Runtime
from octavo.graph.sharding import weight_table
from octavo.spec.devices import Device
from octavo.spec.errors import OctavoError
from octavo.spec.plan import CompiledKernel, Plan
from octavo.spec.rank import Rank
from octavo.spec.weights import Tensor

_TENSOR_MEMORY_COLUMNS = 512


class _Driver:
    """As much of a driver as compiling asks for."""

    def __init__(self, isa: str) -> None:
        self._isa = isa

    def get_current_device(self) -> str:
        return self._isa

    def get_current_stream(self, device: str) -> None:
        return None

    def get_current_target(self) -> Any:
        if self._isa.startswith("sm_"):
            return GPUTarget("cuda", int(self._isa.removeprefix("sm_")), 32)
        return GPUTarget("hip", self._isa, 64 if self._isa.startswith("gfx9") else 32)


class _NoCommunicator:
    def reduce(self, x: Tensor) -> None: ...
    def gather(self, x: Tensor, out: Tensor) -> None: ...
    def send(self, x: Tensor) -> None: ...
    def receive(self, x: Tensor) -> None: ...


class Absent(Runtime):
    device = torch.device("meta")
    processors = 128  # it changes the size of grids, and no kernel

    def __init__(self, chip: Device) -> None:
        self.description, self._driver = chip.name, _Driver(chip.isa)
        self.takes_ptx = chip.isa.startswith("sm_")
        self.kernels: dict[Any, str] = {}  # each with a name

    @contextmanager
    def active(self) -> Iterator[None]:
        drivers = triton.runtime.driver
        before = drivers._active  # `active` would look for a GPU
        drivers.set_active(self._driver)
        try:
            yield
        finally:
            drivers.set_active(before)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        compiled = kernel.run(*args, grid=grid, warmup=True, **OPTIONS | constants)
        words = [kernel.__name__]
        if shape := constants.get("shape"):
            words.append(f"{shape.outputs}x{shape.inputs}")
        if tile := "rows" in constants and constants.get("keys", constants.get("outputs")):
            words.append(f"tile {constants['rows']}x{tile}")
        self.kernels.setdefault(compiled, " ".join(words))

    def multiply(self, x: Tensor, weight: Tensor, dtype: Any) -> Tensor:
        return self.empty(len(x), len(weight), dtype=dtype)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        return list


def dummy_run(plan: Plan, runtime: Runtime) -> None:
    """Launches what any rank would: one with every layer has the kernels of all stages."""
    rank = Rank(range(plan.config.layers), communicator=_NoCommunicator())
    backend = GpuBackend(plan, rank, runtime)
    backend.load(weight_table(plan.config, plan.tensor_parallel), None)
    with runtime.active():
        backend.make_cache(replace(plan, interpret=False))
        backend.dummy_run(f"Compiling for {plan.device.name}")


def compile_kernels(plan: Plan) -> list[CompiledKernel]:
    runtime, found, met = Absent(plan.device), [], Counter[str]()
    dummy_run(plan, runtime)
    for kernel, name in runtime.kernels.items():
        met[name] += 1
        label = name if met[name] == 1 else f"{name} ({met[name]})"
        if (getattr(kernel.metadata, "tmem_size", None) or 0) > _TENSOR_MEMORY_COLUMNS:
            raise OctavoError(
                f"the kernel {label} exceeds the tensor memory of {plan.device.name}. Try a newer "
                "Triton, or another --kv-cache-dtype or --quantization."
            )
        shared, limit = kernel.metadata.shared, plan.device.on_chip_bytes
        found.append(CompiledKernel(label, shared, limit, *_registers(kernel), _notes(kernel)))
    return found


def _registers(kernel: Any) -> tuple[int, int]:
    """A thread's registers, and the bytes that it spills."""

    def number(name: str) -> int:
        return int(re.findall(rf"{name}:\s*(\d+)", text)[0])

    if "amdgcn" in kernel.asm:
        text = kernel.asm["amdgcn"]
        return number(r"\.vgpr_count"), 4 * number(r"\.vgpr_spill_count")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return number("REG"), number("STACK")


def _notes(kernel: Any) -> tuple[str, ...]:
    """ptxas says when it serializes Hopper's matrix instructions, and Triton drops its words."""
    if "wgmma" not in kernel.asm.get("ptx", ""):
        return ()
    from triton.backends.nvidia.compiler import get_ptxas

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(kernel.asm["ptx"])
        command = [get_ptxas(90).path, "-v", "--gpu-name=sm_90a", "kernel.ptx"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return tuple(dict.fromkeys(re.findall(r"\(C75\d\d\) Potential Performance Loss.*", log)))
