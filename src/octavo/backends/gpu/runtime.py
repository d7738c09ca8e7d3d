"""What the back end needs of the place where its kernels run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from octavo.backends.sizes import round_up
from octavo.spec.formats import Encoding
from octavo.spec.weights import Tensor

TORCH_TYPES = {
    Encoding.FLOAT32: torch.float32,
    Encoding.BFLOAT16: torch.bfloat16,
    Encoding.FLOAT16: torch.float16,
}
_STAGED_TYPES = {
    np.dtype(name): getattr(torch, name) for name in ("uint8", "int32", "int64", "float32")
}
ALIGNMENT = 16  # Triton compiles a kernel anew for a pointer that has less
OPTIONS = {"enable_fp_fusion": True}  # of every launch: Triton's default varies with its version

Capture = Callable[[Callable[[], Tensor]], tuple[Callable[[], None], Tensor]]


class CaptureError(Exception):
    """Only recording failed. This rank has run all the collectives that the others have."""


class Runtime(ABC):
    """Work is queued in order, and nothing waits for it but the function that `download` gives."""

    device: Any  # torch's
    description: str
    processors: int  # each of which runs some programs of a kernel at once
    pinned = False
    takes_ptx = False
    _scratch: Tensor = None

    def active(self) -> AbstractContextManager[object]:
        """Surrounds every use."""
        return nullcontext()

    @abstractmethod
    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None: ...

    @abstractmethod
    def multiply(self, x: Tensor, weight: Tensor, dtype: Any) -> Tensor:
        """`x` times the transposed weight, summed in float32."""

    def capturer(self) -> Capture | None:
        """Something that records a function's work, and returns a replay of it and its result.
        The recordings of one capturer share their memory, so a replay spoils the others' results.
        """
        return None

    def taken_bytes(self) -> int | None:
        """What this process has taken of the device, with all that torch keeps for reuse."""
        return None

    def release(self) -> None:  # noqa: B027
        """Gives back the memory of tensors that are gone."""

    def empty(self, *shape: int, dtype: Any = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def scratch(self, count: int, dtype: Any) -> Tensor:
        """Memory that graphs and plain steps share. So it must have grown before any capture."""
        if self._scratch is None or len(self._scratch) < count:
            self._scratch = None
            self._scratch = self.empty(count, dtype=dtype)
        return self._scratch[:count]

    def upload(self, arrays: Sequence[np.ndarray], into: Tensor | None = None) -> list[Tensor]:
        there, starts = self.stage(arrays, into)
        return [
            there[start : start + array.nbytes].view(_STAGED_TYPES[array.dtype]).view(array.shape)
            for start, array in zip(starts, arrays, strict=True)
        ]

    def stage(self, arrays: Sequence[np.ndarray], into: Tensor | None) -> tuple[Tensor, list[int]]:
        """Copies all in one go, end to end, to new memory or to the start of some bytes."""
        *starts, size = accumulate((round_up(a.nbytes, ALIGNMENT) for a in arrays), initial=0)
        # torch hands pinned memory out again only once the copies that read it have run.
        staged = torch.empty(size, dtype=torch.uint8, pin_memory=self.pinned)
        host = staged.numpy()
        for start, array in zip(starts, arrays, strict=True):
            host[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
        there = self.empty(size, dtype=torch.uint8) if into is None else into[:size]
        return there.copy_(staged, non_blocking=True), starts

    def put(self, array: np.ndarray, there: Tensor) -> None:
        """Queues a copy. The host converts it, so that the device needs no room for that."""
        staged = torch.empty(there.shape, dtype=there.dtype, pin_memory=self.pinned)
        there.copy_(staged.copy_(torch.tensor(array)), non_blocking=True)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        """Queues copies to the host. The function waits for them."""
        copies = [each.clone() for each in tensors]
        return lambda: [each.numpy() for each in copies]

    def download_aside(self, tensor: Tensor) -> Callable[[], list[np.ndarray]]:
        """As `download`, for a tensor that nothing will change. So later work may pass the copy."""
        return self.download([tensor])
