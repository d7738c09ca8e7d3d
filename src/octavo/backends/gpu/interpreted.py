"""Runs the kernels on the CPU, with Triton's interpreter.

TRITON_INTERPRET would have to be set before anything imports Triton, and would hold for the whole
process. So the interpreter is switched on here, for a step at a time, with its arithmetic on
bfloat16 and FP8 put right. The kernels cannot tell that they are interpreted.
"""

import functools
import itertools
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ml_dtypes
import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from octavo.backends.gpu.kernels.rows import hadamard_rows
from octavo.backends.gpu.runtime import Runtime
from octavo.spec.plan import Plan
from octavo.spec.weights import Tensor

_HELD_AS_BITS = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5": ml_dtypes.float8_e5m2,
}
_switch = threading.RLock()


def _values(handle: Any) -> np.ndarray:
    kind = _HELD_AS_BITS.get(handle.dtype.scalar.name)
    return handle.data.view(kind).astype(np.float32) if kind else handle.data


def _handle(values: np.ndarray, dtype: Any) -> Any:
    stored = interpreter._get_np_dtype(dtype.scalar)
    rounded = values.astype(_HELD_AS_BITS.get(dtype.scalar.name, stored), copy=False)
    return interpreter.TensorHandle(rounded.view(stored), dtype.scalar)


class _Builder(interpreter.InterpreterBuilder):  # type: ignore[misc]
    def get_bf16(self, value: float) -> Any:
        return _handle(np.array([value], np.float32), tl.bfloat16)

    def cast_impl(self, source: Any, dtype: Any) -> Any:
        return _handle(_values(source), dtype)

    def create_fp_to_fp(self, source: Any, dtype: Any, rounding: Any) -> Any:
        return self.cast_impl(source, dtype)

    def binary_op(self, left: Any, right: Any, operation: Any) -> Any:
        result = operation(_values(left), _values(right))
        return _handle(result, tl.int1 if result.dtype == bool else left.dtype)

    def create_dot(self, left: Any, right: Any, total: Any, *precision: Any) -> Any:
        product = _values(left).astype(np.float32) @ _values(right).astype(np.float32)
        return _handle(product + total.data, total.dtype)


@functools.cache
def _as_python(function: Any) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _call(kernel: Any, *args: Any, **constants: Any) -> Any:
    return _as_python(kernel.fn)(*args, **constants)


class Interpreted(Runtime):
    device = torch.device("cpu")
    processors = 1

    def __init__(self, plan: Plan) -> None:
        self.description = f"{plan.device.name}, interpreted on the CPU"

    @contextmanager
    def active(self) -> Iterator[None]:
        builder = interpreter.interpreter_builder
        with _switch, ExitStack() as undo, warnings.catch_warnings(action="ignore"):  # of NaNs
            if not isinstance(builder, _Builder):
                for function in (
                    hadamard_rows,
                    tl.sum,
                ):  # one knows the language as `tl`, one as `core`
                    patches = interpreter._patch_lang(function.fn)
                    undo.callback(patches.restore)
                patches.set_attr(builder, "__class__", _Builder)
                patches.set_attr(
                    builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False)
                )
                patches.set_attr(triton.JITFunction, "__call__", _call)
                patches.set_attr(tl.tensor, "__index__", lambda x: x.handle.data.item())
            yield

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        given = dict(zip(kernel.arg_names, args, strict=False)) | constants
        values = [
            given[each.name] if each.is_constexpr else interpreter._implicit_cvt(given[each.name])
            for each in kernel.params
        ]
        builder, grid = interpreter.interpreter_builder, (*grid, 1, 1)[:3]
        builder.set_grid_dim(*grid)
        for program in itertools.product(*map(range, grid)):
            builder.set_grid_idx(*program)
            _call(kernel, *values)

    def multiply(self, x: Tensor, weight: Tensor, dtype: Any) -> Tensor:
        return torch.mm(x.float(), weight.float().t()).to(dtype)
