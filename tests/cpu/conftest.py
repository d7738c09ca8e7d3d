import ml_dtypes
import numpy as np
import pytest

from octavo.backends.arrays import by_field
from octavo.backends.cpu import kernels, layout
from octavo.backends.cpu.weights import Packer
from octavo.spec.batch import Segment
from octavo.spec.formats import Encoding, LayerFormat, cache_sides
from octavo.spec.layers import LayerSpec
from octavo.spec.weights import Part, Weight


class Rig:
    """A program, with ways to get arrays into and out of its buffers."""

    def __init__(self, native, dtype="float32", threads=1):
        self.native = native
        self.encoding = Encoding(dtype)
        self.dtype = native.Encoding[self.encoding.name]
        self.program = native.Program(threads)
        self.memory = {}

    def rows(self, values):
        """A buffer that holds the values, and a view of it."""
        count, width = values.shape
        array = np.zeros((count, layout.round_up(width, 32)), np.float32)
        array[:, :width] = values
        return self.native.Rows(array.reshape(-1).view(np.uint8), count, width), array[:, :width]

    def operand(self, count, width):
        memory = np.zeros(layout.buffer_bytes(count, width), np.uint8)
        operand = self.native.Operand(memory, count, width, self.dtype)
        self.memory[id(operand)] = memory
        return operand

    def vector(self, values):
        return np.pad(values, (0, -len(values) % 32)).astype(np.float32)

    def matrix(self, values, gated=False, format=None):
        """`values` is an array or, with a format, `Quantized`."""
        outputs, inputs = (values.codes if format else values).shape
        weight = Weight("w", (Part("w", outputs),), inputs, format=format)
        memory = np.zeros(layout.weight_bytes(weight, self.encoding), np.uint8)

        def read(_, start, stop):
            if format is None:
                return values[start:stop]
            return by_field([values], lambda arrays: arrays[0][start:stop])

        return Packer(self.native, self.program, self.encoding).pack(weight, read, memory, gated)

    def staged(self, operand, matrix, count):
        if matrix.staged is None:
            return operand
        memory = np.zeros(layout.buffer_bytes(count, matrix.width), np.uint8)
        out = self.native.Operand(memory, count, matrix.width, matrix.staged)
        self.program.stage(operand, matrix, out)
        return out

    def cache(self, format, blocks, block_size, heads, head_size, scales=None):
        """A cache full of 0xFF, which is NaN in every floating type."""
        sides = LayerFormat(*map(Encoding, cache_sides(format)))
        [(_, size)] = layout.pieces(LayerSpec(heads, heads, head_size, 1.0), sides, block_size)
        memory = np.full(blocks * size, 0xFF, np.uint8)
        kv = (self.native.Encoding[each.name] for each in sides)
        scales = np.float32(scales or [1] * 2 * heads).ravel()
        return self.native.Cache(memory, self.dtype, *kv, block_size, heads, head_size, scales)

    def watch(self, operand, count):
        """An array that holds the operand's values after each run."""
        seen, tile = np.zeros((count, operand.width), np.float32), self.native.TILE_ROWS
        values = self.memory[id(operand)].view(ml_dtypes.bfloat16 if operand.paired else np.float32)
        chunk = operand.chunk_bytes // values.itemsize
        padded = layout.round_up(operand.width, chunk)

        def copy(rows):
            tiles = values[: layout.round_up(rows, tile) * padded].reshape(
                -1, padded // chunk, tile, chunk
            )
            seen[:rows] = tiles.swapaxes(1, 2).reshape(-1, padded)[:rows, : seen.shape[1]]

        self.program.call(copy)
        return seen

    def run(self, count):
        self.program.run([0] * count, [Segment(0, count, [])], [])


@pytest.fixture(scope="session", params=kernels.supported())
def rig(request):
    """Makes rigs, for each instruction set that this processor has."""
    native = kernels.load(kernels.choose(request.param))
    return lambda *arguments, **settings: Rig(native, *arguments, **settings)
