"""Which pages attention walks through, and which queries read each key there.

A layer with an `int4` side has two walks, one for its own pages and one for their 8-bit copy.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from octavo.backends.tpu.centres import STRETCH, STRIDE
from octavo.backends.tpu.pages import Page
from octavo.spec.formats import FIRST_TOKENS, LATEST_GROUP, LATEST_TOKENS


class Segments(NamedTuple):
    """A step's sequences, padded with empty ones."""

    bounds: Array  # the first token of each, and then the end of the last
    starts: Array  # the position of that first token
    table: Array  # their block tables, end to end and of equal length
    fine_table: Any = None  # those of any copies, end to end, without the entries that are skipped
    fine_origins: Any = None  # where each segment's is


class Span(NamedTuple):
    """The tokens of one segment within a program's tile."""

    segment: Array
    token: Array  # the first, counted from the tile's
    count: Array
    start: Array  # its position
    stop: Array  # the walk's length in keys
    skipped: Array  # the pages that it leaves out after the first


def latest(position: Any) -> Any:
    """Where the latest tokens begin for a query."""
    return (position & -LATEST_GROUP) + LATEST_GROUP - LATEST_TOKENS


def skipped_pages(xp: Any, position: Any, page: int) -> Any:
    """Of a copy: those between the first and the latest. `xp` is NumPy or JAX's."""
    return xp.maximum(latest(position) - page, 0) >> page.bit_length() - 1


@dataclass(frozen=True)
class Walk:
    """Through a layer's only cache. A chunk is the pages that fill a buffer."""

    pages: tuple[Page, ...]  # of keys and of values
    count: int  # in a chunk
    window: int | None
    ahead: int  # how many later tokens a token sees

    stride = STRETCH  # between the stretches of centres that it takes

    @property
    def page(self) -> int:
        return self.pages[0].tokens

    @property
    def keys(self) -> int:
        """In a chunk."""
        return self.count * self.page

    def narrow(self, span: Span) -> Span:
        """From one over all the positions that its tokens see."""
        return span

    def first_key(self, span: Span) -> Array | None:
        """Pages before this key's may be gone. None if it is the first."""
        return jnp.maximum(span.start + 1 - self.window, 0) if self.window else None

    def first_chunk(self, span: Span) -> Array:
        first = self.first_key(span)
        return jnp.int32(0) if first is None else lax.div(first, self.keys)

    def block(self, segments: Segments, span: Span, page: Array) -> Array:
        entries = segments.table.shape[0] // segments.starts.shape[0]
        return segments.table[span.segment * entries + page]

    def positions(self, span: Span, keys: Array) -> Array:
        return keys

    def readers(self, positions: Array, never: Array) -> tuple[Array, Array | None]:
        """For keys: the position of the first query that reads each, and of the first that no
        longer does. `never` is past all the queries."""
        return positions - self.ahead, positions + self.window if self.window else None


class CoarseWalk(Walk):
    """Through a cache that has a copy."""

    def narrow(self, span: Span) -> Span:
        first = self.first_key(span)
        least = 1 if first is None else first + 1  # every segment has a chunk
        return span._replace(stop=jnp.maximum(latest(span.start + span.count - 1), least))

    def readers(self, positions: Array, never: Array) -> tuple[Array, Array | None]:
        return _handover(positions, never), super().readers(positions, never)[1]


class FineWalk(Walk):
    """Through the copy: its first page and then the latest, which for a decode share a chunk."""

    stride = STRIDE  # so that one stretch has all of a chunk, wherever that starts

    def narrow(self, span: Span) -> Span:
        skipped = skipped_pages(jnp, span.start, self.page)
        return span._replace(stop=span.stop - skipped * self.page, skipped=skipped)

    def first_key(self, span: Span) -> None:
        return None

    def block(self, segments: Segments, span: Span, page: Array) -> Array:
        further = span.skipped - skipped_pages(jnp, segments.starts[span.segment], self.page)
        entry = segments.fine_origins[span.segment] + jnp.where(page > 0, page + further, 0)
        return jnp.asarray(segments.fine_table[entry])

    def positions(self, span: Span, keys: Array) -> Array:
        return jnp.where(keys < self.page, keys, keys + span.skipped * self.page)

    def readers(self, positions: Array, never: Array) -> tuple[Array, Array]:
        (since, until), end = super().readers(positions, never), _handover(positions, never)
        return since, end if until is None else jnp.minimum(until, end)


def _handover(positions: Array, never: Array) -> Array:
    """For keys: the first query that does not read each from the copy."""
    return jnp.where(positions < FIRST_TOKENS, never, (positions & -LATEST_GROUP) + LATEST_TOKENS)
