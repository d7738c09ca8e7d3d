"""A GPU of this machine. torch's `cuda` functions serve for ROCm too."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from octavo.backends.gpu.kernels.rows import hadamard_rows
from octavo.backends.gpu.runtime import OPTIONS, TORCH_TYPES, Capture, CaptureError, Runtime
from octavo.spec.errors import OctavoError, first_line
from octavo.spec.plan import Plan
from octavo.spec.weights import Tensor

_REDUCED_PRECISION = [f"allow_{each}_reduced_precision_reduction" for each in ("bf16", "fp16")]


class Present(Runtime):
    pinned = True

    def __init__(self, plan: Plan, index: int) -> None:
        # The plan counted GPUs as nvidia-smi does, and CUDA would put the fastest first.
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        _check_torch(plan, index)
        self.device = torch.device("cuda", index)
        facts = torch.cuda.get_device_properties(index)
        self.description, self.processors = facts.name, facts.multi_processor_count
        target = f"sm_{facts.major}{facts.minor}"
        target = facts.gcnArchName.partition(":")[0] if torch.version.hip else target
        if target != plan.device.isa:
            raise OctavoError(
                f"the plan is for a {plan.device.isa} GPU, but {facts.name} is a {target}. Choose "
                "GPUs of one kind with CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES."
            )
        self.takes_ptx = not torch.version.hip
        with self.active():
            self.release()
            # The plan's figure is from before this process had a context on the GPU.
            self._free = max(plan.device.free_bytes or 0, torch.cuda.mem_get_info(index)[0])
            self._check_triton()
            self._widens = self._can_widen(TORCH_TYPES[plan.dtype])
            self._side, self._copier = torch.cuda.Stream(), torch.cuda.Stream()
        self._leaving: Tensor = None

    @contextmanager
    def active(self) -> Iterator[None]:
        # Left on, these let cuBLAS add the parts of a split sum in 16 bits.
        settings, before = torch.backends.cuda.matmul, {}
        for name in _REDUCED_PRECISION:
            before[name] = getattr(settings, name)
            setattr(settings, name, False)
        try:
            with torch.cuda.device(self.device):  # Triton launches on the thread's current device
                yield
        finally:
            for name, value in before.items():
                setattr(settings, name, value)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        kernel.run(*args, grid=grid, warmup=False, **OPTIONS | constants)

    def multiply(self, x: Tensor, weight: Tensor, dtype: Any) -> Tensor:
        if dtype != x.dtype and self._widens:
            return torch.mm(x, weight.t(), out_dtype=dtype)
        return torch.mm(x, weight.t()).to(dtype)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        copies = [torch.empty(each.shape, dtype=each.dtype, pin_memory=True) for each in tensors]
        for copy, each in zip(copies, tensors, strict=True):
            copy.copy_(each, non_blocking=True)
        copied = torch.cuda.Event()
        copied.record()

        def wait() -> list[np.ndarray]:
            copied.synchronize()
            return [each.numpy() for each in copies]

        return wait

    def download_aside(self, tensor: Tensor) -> Callable[[], list[np.ndarray]]:
        main = torch.cuda.current_stream()
        # The last one's memory may be reused after this, so that two at most take any.
        main.wait_stream(self._copier)
        self._leaving = tensor
        self._copier.wait_stream(main)
        with torch.cuda.stream(self._copier):
            return self.download([tensor])

    def capturer(self) -> Capture:
        pool, side = torch.cuda.graph_pool_handle(), self._side

        def capture(work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
            main, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
            side.wait_stream(main)
            # This also brings the main stream back after a failed capture, which torch does not.
            with torch.cuda.stream(side):
                work()  # compiling, and making the stream's workspace, cannot be captured
                try:
                    # Other threads go on using the GPU: NCCL's watchdog asks about its events.
                    with torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"):
                        result = work()
                except Exception as error:  # torch's, Triton's or the communicator's
                    raise CaptureError(first_line(error)) from error
            main.wait_stream(side)
            return graph.replay, result

        return capture

    def taken_bytes(self) -> int:
        torch.cuda.synchronize(self.device)
        return self._free - torch.cuda.mem_get_info(self.device.index)[0]

    def release(self) -> None:
        torch.cuda.synchronize(self.device)
        self._leaving = None
        gc.collect()
        torch.cuda.empty_cache()

    def _check_triton(self) -> None:
        try:
            ones = torch.ones(16, device=self.device)
            self.launch(hadamard_rows, (1,), ones, torch.empty_like(ones), 1, stages=4, rows=1)
        except Exception as error:  # of any kind: it runs compilers and loads what they make
            raise OctavoError(
                f"Triton cannot run a kernel on {self.description} ({first_line(error)}). It needs "
                "a C compiler and Python's headers (such as gcc and python3-dev), and a GPU and "
                "a driver that are recent enough for it. Or pass --device cpu."
            ) from None

    def _can_widen(self, dtype: Any) -> bool:
        """Whether 16-bit matmuls can give float32. On ROCm, that depends on the version."""
        ones = torch.ones((16, 16), dtype=dtype, device=self.device)
        try:
            return bool((torch.mm(ones, ones.t(), out_dtype=torch.float32) == 16).all())
        except RuntimeError:
            return False


def _check_torch(plan: Plan, index: int) -> None:
    kind = "CUDA" if plan.device.isa.startswith("sm_") else "ROCm"
    if not (torch.version.cuda if kind == "CUDA" else torch.version.hip):
        raise OctavoError(
            f"{plan.device.name} needs PyTorch built for {kind}, and {torch.__version__} is not. "
            "Install that build (see pytorch.org), or pass --device cpu."
        )
    if not torch.cuda.is_available() or index >= torch.cuda.device_count():
        raise OctavoError(
            f"PyTorch {torch.__version__} cannot use {plan.device.name} (GPU {index}). Check that "
            f"the driver is recent enough for its {kind}, or pass --device cpu."
        )
