"""Unpacks quantized matrices from the layouts of their tools.

A class checks its tensors' names, types and shapes on construction, and reads nothing until asked.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import ml_dtypes
import numpy as np

from octavo.checkpoint.files import FLOATS, Stored, TensorFiles
from octavo.spec.formats import Encoding
from octavo.spec.weights import Packing, Quantized, Storage

_WORDS = ("I32", "U32")
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7], np.uint32)  # of eight outputs in their word


class Matrix(ABC):
    _code_tensor: Stored
    _scale_tensor: Stored
    _zero_tensor: Stored | None = None
    _group_index: Stored | None = None

    def __init__(
        self, files: TensorFiles, module: str, rows: int, columns: int, storage: Storage
    ) -> None:
        self._files, self._module = files, module
        self._rows, self._columns = rows, columns
        self._storage, self._format = storage, storage.format
        self._bits, self._groups = storage.format.codes.bits, storage.format.groups(columns)
        self._find()

    def read(self, rows: np.ndarray) -> Quantized:
        """With the columns of each group side by side, and the scales in the file's type."""
        codes, order = self._read_codes(rows), self.order
        codes = codes if order is None else codes.take(order, axis=1)
        zeros = self._zeros
        return Quantized(codes, self._scales[rows], None if zeros is None else zeros[rows], order)

    @cached_property
    def order(self) -> np.ndarray | None:
        if self._group_index is None:
            return None
        groups, plain = self._group_index.array(), np.arange(self._columns) // self._format.group
        if self._format.reordered:
            order = np.argsort(groups, kind="stable").astype(np.int32)
            if np.array_equal(groups[order], plain):
                return order
        elif np.array_equal(groups, plain):
            return None
        raise self._group_index.error(
            "does not fit the group size and the act-order in config.json. "
            "Check that the two belong together."
        )

    @cached_property
    def _scales(self) -> np.ndarray:
        scales = self._read_scales()
        if not np.isfinite(scales.astype(np.float32)).all():
            raise self._scale_tensor.error("holds NaN or infinity. Quantize the model again.")
        return scales

    @cached_property
    def _zeros(self) -> np.ndarray | None:
        if self._zero_tensor is None:
            return None
        zeros = self._read_zeros(self._zero_tensor)
        if self._format.zero_points:
            return np.ascontiguousarray(zeros)
        # A symmetric checkpoint that names the wrong GPTQ layout has all of them off by one.
        if zeros.min() != zeros.max() or abs(int(zeros.max())) > 1:
            raise self._zero_tensor.error(
                "is not symmetric, as config.json says it is. Check that the two belong together."
            )
        return None

    def _tensor(self, suffix: str, types: tuple[str, ...], *shapes: tuple[int, ...]) -> Stored:
        return self._files.checked(f"{self._module}.{suffix}", types, *shapes)

    def _has(self, suffix: str) -> bool:
        return f"{self._module}.{suffix}" in self._files.tensors

    def _find_order(self, suffix: str) -> None:
        if self._format.reordered or self._has(suffix):
            self._group_index = self._tensor(suffix, ("I32", "I64"), (self._columns,))

    def _words(self, count: int) -> int:
        return -(-count * self._bits // 32)

    def _unpack(self, words: np.ndarray, count: int) -> np.ndarray:
        """Each row's first codes, which fill its words from the low bits, less half their range."""
        codes = np.ascontiguousarray(words).view(np.uint8)
        codes = _halves(codes) if self._bits == 4 else codes
        return (codes[:, :count] - np.uint8(2 ** (self._bits - 1))).view(np.int8)

    @abstractmethod
    def _find(self) -> None:
        """Checks the tensors and sets the fields that name them."""

    @abstractmethod
    def _read_codes(self, rows: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _read_scales(self) -> np.ndarray: ...

    def _read_zeros(self, tensor: Stored) -> np.ndarray:
        return tensor.array()


class _Gptq(Matrix):
    """Tensors are [inputs, outputs]. Codes are packed along the first axis, zeros the second."""

    def _find(self) -> None:
        self._code_tensor = self._tensor("qweight", _WORDS, self._code_shape())
        self._scale_tensor = self._tensor("scales", FLOATS, (self._groups, self._rows))
        if self._format.zero_points or self._has("qzeros"):
            shape = (self._groups, self._words(self._rows))
            self._zero_tensor = self._tensor("qzeros", _WORDS, shape)
        self._find_order("g_idx")

    def _code_shape(self) -> tuple[int, int]:
        return self._words(self._columns), self._rows

    @cached_property
    def _packed(self) -> np.ndarray:
        """Stays mapped, because any few rows lie on all its pages."""
        return self._code_tensor.array().view("<u4").T

    def _read_codes(self, rows: np.ndarray) -> np.ndarray:
        return self._unpack(self._packed[rows], self._columns)

    def _read_scales(self) -> np.ndarray:
        return np.ascontiguousarray(self._scale_tensor.array().T)

    def _read_zeros(self, tensor: Stored) -> np.ndarray:
        words = tensor.array().view("<u4")
        if self._storage.packing is Packing.GPTQ:
            # Added to whole words, because the tools let a zero of 0 borrow from its neighbour.
            words = words + np.uint32(0x11111111 if self._bits == 4 else 0x01010101)
        return self._unpack(words, self._rows).T


class _Awq(_Gptq):
    """Codes too are packed along the outputs, which are interleaved within a word."""

    def _code_shape(self) -> tuple[int, int]:
        return self._columns, self._words(self._rows)

    def _read_codes(self, rows: np.ndarray) -> np.ndarray:
        return self._pick(self._packed, rows)

    def _read_zeros(self, tensor: Stored) -> np.ndarray:
        return self._pick(tensor.array().view("<u4").T, np.arange(self._rows))

    @staticmethod
    def _pick(words: np.ndarray, rows: np.ndarray) -> np.ndarray:
        needed, at = np.unique(rows // 8, return_inverse=True)
        picked = np.ascontiguousarray(words[needed])[at]
        picked >>= 4 * _AWQ_PLACES[rows % 8, None]
        return (picked.astype(np.int8) & 15) - np.int8(8)


class _Bytes(Matrix):
    """Tensors are [outputs, inputs]. A scale is for a group, a block, a row or the whole."""

    def _find(self) -> None:
        self._find_codes()
        blocks = -(-self._rows // self._storage.block_rows)
        shapes: list[tuple[int, ...]] = [(blocks, self._groups)]
        if self._groups == 1:
            shapes += [(blocks,), (1, 1), (1,), ()]
        # In spite of its name, the inverse is a factor like the other.
        suffix = "weight_scale_inv" if self._has("weight_scale_inv") else "weight_scale"
        self._scale_tensor = self._tensor(suffix, (*FLOATS, "F8_E8M0"), *shapes)
        stored = self._files.tensors.get(f"{self._module}.weight_zero_point")
        if self._format.zero_points or (stored and self._format.codes is not Encoding.E4M3):
            packed = (self._words(self._rows), self._groups)
            self._zero_tensor = (
                self._tensor("weight_zero_point", _WORDS, packed)
                if stored and stored.dtype in _WORDS
                else self._tensor("weight_zero_point", ("I8",), *shapes)
            )
        self._find_order("weight_g_idx")

    def _find_codes(self) -> None:
        dtype = "F8_E4M3" if self._format.codes is Encoding.E4M3 else "I8"
        self._code_tensor = self._tensor("weight", (dtype,), (self._rows, self._columns))

    def _read_codes(self, rows: np.ndarray) -> np.ndarray:
        codes: np.ndarray = self._code_tensor.array()[rows]
        if self._bits == 4 and not -8 <= codes.min() <= codes.max() <= 7:
            raise self._code_tensor.error(
                "has more than the 4 bits that config.json calls for. "
                "Check that the two belong together."
            )
        return codes

    def _read_scales(self) -> np.ndarray:
        return self._for_each_row(self._scale_tensor)

    def _read_zeros(self, tensor: Stored) -> np.ndarray:
        if tensor.dtype in _WORDS:
            return self._unpack(tensor.array().T, self._rows).T
        return self._for_each_row(tensor)

    def _for_each_row(self, tensor: Stored) -> np.ndarray:
        values = tensor.array().reshape(-1, self._groups)
        return values.take(np.arange(self._rows) // self._storage.block_rows, axis=0, mode="clip")


class _Words(_Bytes):
    def _find_codes(self) -> None:
        shape = (self._rows, self._words(self._columns))
        self._code_tensor = self._tensor("weight_packed", _WORDS, shape)

    def _read_codes(self, rows: np.ndarray) -> np.ndarray:
        return self._unpack(self._code_tensor.array()[rows], self._columns)


class _Nibbles(Matrix):
    """4-bit floats, the even column in a byte's low half. MXFP4's scales are powers of two.
    NVFP4's are FP8, under one more for the matrix."""

    def _find(self) -> None:
        rows, groups = self._rows, self._groups
        shapes = (rows, -(-self._columns // 2)), (rows, groups, self._format.group // 2)
        suffix = "weight_packed" if self._has("weight_packed") else "weight"
        self._code_tensor = self._tensor(suffix, ("U8",), *shapes)
        types = ("F8_E4M3",) if self._format.row_factors else ("U8", "F8_E8M0")
        self._scale_tensor = self._tensor("weight_scale", types, (rows, groups))
        if self._format.row_factors:
            self._divides = suffix == "weight_packed"  # as only compressed-tensors calls it
            suffix = "weight_global_scale" if self._divides else "weight_scale_2"
            self._factor_tensor = self._tensor(suffix, FLOATS, (), (1,))

    def read(self, rows: np.ndarray) -> Quantized:
        if not self._format.row_factors:
            return super().read(rows)
        return super().read(rows)._replace(factors=np.full((len(rows), 1), self._factor, "f"))

    @cached_property
    def _factor(self) -> float:
        """ModelOpt's multiplies, and that of compressed-tensors divides."""
        value = float(self._factor_tensor.array().item())
        if not 1e-30 < value < 1e30:
            raise self._factor_tensor.error(f"holds the scale {value:g}. Quantize the model again.")
        return 1 / value if self._divides else value

    def _read_codes(self, rows: np.ndarray) -> np.ndarray:
        packed = np.ascontiguousarray(self._code_tensor.array()[rows]).reshape(len(rows), -1)
        return _halves(packed)[:, : self._columns].view(ml_dtypes.float4_e2m1fn)

    def _read_scales(self) -> np.ndarray:
        scales = self._scale_tensor.array()
        if self._format.row_factors:
            return scales
        return scales.view(ml_dtypes.float8_e8m0fnu).astype(ml_dtypes.bfloat16)


def _halves(packed: np.ndarray) -> np.ndarray:
    """Each byte as two, the low half first."""
    wide = packed.astype("<u2")
    return ((wide | wide << 4) & 0x0F0F).view(np.uint8)


LAYOUTS: dict[Packing, type[Matrix]] = {
    Packing.GPTQ: _Gptq,
    Packing.GPTQ_V2: _Gptq,
    Packing.AWQ: _Awq,
    Packing.WORDS: _Words,
    Packing.BYTES: _Bytes,
    Packing.NIBBLES: _Nibbles,
}
