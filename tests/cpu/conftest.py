import numpy as np
import pytest

from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.cpu import kernels, layout
from octavo.spec.batch import Segment
from octavo.spec.formats import Encoding


class Rig:
    """A program, with ways to get arrays into and out of its buffers."""

    def __init__(self, native, dtype="float32", threads=1):
        self.native = native
        self.encoding = Encoding(dtype)
        self.dtype = native.Encoding[self.encoding.name]
        self.program = native.Program(threads)

    def rows(self, values):
        """A buffer that holds the values, and a view of it."""
        count, width = values.shape
        array = np.zeros((count, layout.round_up(width, 32)), np.float32)
        array[:, :width] = values
        return self.native.Rows(array.reshape(-1).view(np.uint8), count, width), array[:, :width]

    def operand(self, count, width):
        memory = np.zeros(layout.buffer_bytes(count, width), np.uint8)
        return self.native.Operand(memory, count, width, self.dtype)

    def vector(self, values):
        return np.pad(values, (0, -len(values) % 32)).astype(np.float32)

    def matrix(self, values, gated=False):
        outputs, inputs = values.shape
        size = layout.round_up(outputs, 32) * layout.round_up(inputs, 16) * self.encoding.bits // 8
        matrix = self.native.Matrix(np.zeros(size, np.uint8), self.dtype, outputs, inputs, gated)
        self.program.fill(matrix, 0, values.astype(NUMPY_TYPES[self.encoding]).view(np.uint8))
        return matrix

    def cache(self, format, blocks, block_size, heads, head_size):
        """A cache full of 0xFF, which is NaN in every floating type."""
        encoding = Encoding(format)
        size = (
            2 * blocks * block_size * heads * encoding.vector_bytes(layout.round_up(head_size, 16))
        )
        kv = (self.native.Encoding[encoding.name],) * 2
        memory = np.full(size, 0xFF, np.uint8)
        return self.native.Cache(memory, self.dtype, *kv, block_size, heads, head_size)

    def watch(self, operand, count):
        """A view that holds the operand's values after each run."""
        out, view = self.rows(np.zeros((count, operand.width)))
        self.program.linear(operand, self.matrix(np.eye(operand.width)), None, out)
        return view

    def run(self, count):
        self.program.run([0] * count, [Segment(0, count, [])], [])


@pytest.fixture(scope="session", params=kernels.supported())
def rig(request):
    """Makes rigs, for each instruction set that this processor has."""
    native = kernels.load(request.param)
    return lambda *arguments, **settings: Rig(native, *arguments, **settings)
