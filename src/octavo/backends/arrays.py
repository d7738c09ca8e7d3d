"""NumPy's view of the encodings, of weights and of a batch."""

import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from octavo.spec.adapters import NO_ADAPTER
from octavo.spec.batch import MOST_SNAPSHOTS, Batch
from octavo.spec.formats import Encoding, KeyStatistics
from octavo.spec.graph import Graph
from octavo.spec.layers import LayerSpec
from octavo.spec.ops import Input
from octavo.spec.weights import Quantized, Role

SAVES = MOST_SNAPSHOTS + 1  # of a segment's recurrent state
NUMPY_TYPES: dict[Encoding, np.dtype] = {
    Encoding.FLOAT32: np.dtype(np.float32),
    Encoding.BFLOAT16: np.dtype(ml_dtypes.bfloat16),
    Encoding.FLOAT16: np.dtype(np.float16),
    Encoding.E4M3: np.dtype(ml_dtypes.float8_e4m3fn),
    Encoding.E4M3FNUZ: np.dtype(ml_dtypes.float8_e4m3fnuz),
    Encoding.E5M2: np.dtype(ml_dtypes.float8_e5m2),
    Encoding.SCALED_E4M3: np.dtype(ml_dtypes.float8_e4m3fn),
    Encoding.INT8: np.dtype(np.int8),
    Encoding.INT4: np.dtype(np.int8),
    Encoding.E2M1: np.dtype(ml_dtypes.float4_e2m1fn),  # in the low half of a byte
}


@functools.cache
def hadamard(size: int) -> np.ndarray:
    """Sylvester's matrix, scaled to be its own inverse. `size` is a power of two."""
    index = np.arange(size)
    return ((-1.0) ** np.bitwise_count(index[:, None] & index) / size**0.5).astype(np.float32)


def rotate(x: np.ndarray) -> np.ndarray:
    """Transforms the last axis, in blocks of the largest power of two that divides it."""
    block = x.shape[-1] & -x.shape[-1]
    return (x.reshape(-1, block) @ hadamard(block)).reshape(x.shape)


def by_field(pieces: list[Any], make: Callable[[list[np.ndarray]], np.ndarray]) -> Any:
    """Makes rows of a weight from some others, plain or `Quantized`. All have one order."""
    if not isinstance(first := pieces[0], Quantized):
        return make(pieces)
    names = (name for name, x in first._asdict().items() if x is not None and name != "order")
    return first._replace(**{n: make([getattr(each, n) for each in pieces]) for n in names})


def join_rows(pieces: list[Any]) -> Any:
    def join(arrays: list[np.ndarray]) -> np.ndarray:
        mixed = len({each.dtype for each in arrays}) > 1
        return np.concatenate([each.astype(np.float32) for each in arrays] if mixed else arrays)

    return pieces[0] if len(pieces) == 1 else by_field(pieces, join)


def split_heads(spec: LayerSpec, rows: Any) -> list[Any]:
    """Attention's input as [token, head, channel], for each section. Any array library does."""
    ends, (key, value) = np.cumsum([0, *spec.sections]), spec.sizes
    sections = (rows[:, start:stop] for start, stop in pairwise(ends))
    sizes = zip(sections, (key, key, value, value), strict=False)
    return [each.reshape(len(rows), each.shape[1] // size, size) for each, size in sizes]


class FlatBatch(NamedTuple):
    starts: np.ndarray  # for each segment
    lengths: np.ndarray
    entries: np.ndarray  # how many its block tables use
    tables: np.ndarray  # [entry, group], segment after segment
    positions: np.ndarray  # for each token
    blocks: np.ndarray  # [token, group]: where its key and value go


def flatten(batch: Batch, block_size: int, groups: int) -> FlatBatch:
    firsts, counts, owned = zip(*batch.segments, strict=True) if batch.segments else [()] * 3
    starts, lengths = np.array(firsts, np.int64), np.array(counts, np.int64)
    entries = -(-(starts + lengths) // block_size)
    tables = np.empty((entries.sum(), groups), np.int32)
    for group in range(groups if owned else 0):
        used = [each[group][:n] for each, n in zip(owned, entries.tolist(), strict=True)]
        np.concatenate(used, out=tables[:, group])
    segment, offset = ragged(lengths)
    positions = starts[segment] + offset
    blocks = tables[(entries.cumsum() - entries)[segment] + positions // block_size]
    return FlatBatch(starts, lengths, entries, tables, positions, blocks)


def selected_rows(batch: Batch) -> list[int]:
    """Those that `Select` keeps."""
    return [each.row for each in batch.logits_requests] + batch.hidden_rows


def row_adapters(batch: Batch) -> np.ndarray:
    if not batch.adapters:
        return np.full(len(batch.tokens), NO_ADAPTER, np.int32)
    return np.array(batch.adapters, np.int32).repeat([each.length for each in batch.segments])


def row_inputs(batch: Batch, width: int) -> np.ndarray:
    values = batch.inputs or bytes(4 * len(batch.tokens) * width)
    return np.frombuffer(values, np.float32).reshape(len(batch.tokens), width)


@functools.lru_cache(maxsize=8)
def input_width(graph: Graph) -> int:
    """0 if it has no `Input`."""
    return next((node.width for node in graph if isinstance(node.op, Input)), 0)


@functools.lru_cache(maxsize=8)
def has_token_types(graph: Graph) -> bool:
    return any(each.role is Role.TOKEN_TYPES for each in graph.weights)


def padded_rows(array: np.ndarray, length: int, filler: int = 0) -> np.ndarray:
    """With at least so many."""
    if length <= len(array):
        return array
    padded = np.full((length, *array.shape[1:]), filler, array.dtype)
    padded[: len(array)] = array
    return padded


class FlatStates(NamedTuple):
    """For each segment. One with fewer saves than there is room for has the slot -1 in the last."""

    rows: np.ndarray  # its first
    lengths: np.ndarray
    sources: np.ndarray  # -1 for zeros
    counts: np.ndarray  # [segment, save]: after how many of its tokens the state is saved
    slots: np.ndarray  # and where


def flatten_states(batch: Batch) -> FlatStates:
    starts, lengths = np.array([each[:2] for each in batch.segments], np.int32).reshape(-1, 2).T
    sources, targets = np.array([each[:2] for each in batch.state_slots], np.int32).reshape(-1, 2).T
    counts, slots = lengths[:, None].repeat(SAVES, 1), np.full((len(lengths), SAVES), -1, np.int32)
    slots[:, 0] = targets
    for index, (_, target, snapshots) in enumerate(batch.states):
        for at, (count, slot) in enumerate(snapshots):
            counts[index, at], slots[index, at : at + 2] = count, (slot, target)
    rows = lengths.cumsum(dtype=np.int32) - lengths
    return FlatStates(rows, lengths, np.where(starts > 0, sources, np.int32(-1)), counts, slots)


def ragged(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the items of lists of these lengths: which list each is in, and its place there."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (counts.cumsum() - counts)[owner]


def padded_statistics(found: KeyStatistics | None, heads: int, width: int) -> np.ndarray:
    """[mean or balance, KV head, channel]. What is missing leaves a key as it is."""
    both = np.zeros((2, heads, width), np.float32)
    both[1] = 1
    if found:
        given = np.frombuffer(b"".join(found), np.float32).reshape(2, heads, -1)
        both[..., : given.shape[2]] = given
    return both
