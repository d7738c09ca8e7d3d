"""Balances the columns of matrices before they are rounded to 4 bits, with no calibration.

Training leaves small weights in the columns whose inputs are large. A group's scale would round
those to almost nothing, although their errors count most. So a small column is scaled up, and the
weight that writes its input is scaled down to match.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from octavo.graph.links import Link, links
from octavo.graph.sharding import lower
from octavo.quantization.weight_formats import with_formats
from octavo.spec.adapters import Factors
from octavo.spec.config import ModelConfig
from octavo.spec.formats import Encoding
from octavo.spec.ops import MOST_EXPERTS
from octavo.spec.weights import Part, Weight

ReadPart = Callable[[Weight, Part, np.ndarray], np.ndarray]  # gives a copy of those rows

# The sizes that count, of a column beside the average. One may also be small because it is unused.
_SMALLEST, _LARGEST = 1 / 4, 2
_VALUES_AT_A_TIME = 2**20


class Balance:
    """Reads a model that computes the same as the stored one. Only `int4` at load changes it."""

    def __init__(self, config: ModelConfig, read: ReadPart) -> None:
        self._read = read
        scheme, useful = config.quantization, []
        if scheme and scheme.at_load:
            # Formats for one rank, so that no value depends on how many there are.
            whole = with_formats(replace(config, quantization=None), scheme.method)
            useful = [each for each in links(lower(whole, 1, range(whole.layers))) if _guides(each)]
        self._written = {weight.key: link for link in useful for weight in link.writers}
        self._inputs = {weight.key: link for link in useful for weight in link.readers}
        # All the experts of a layer are written before the first is read.
        self._measured = lru_cache(maxsize=2 * MOST_EXPERTS)(self._measure)

    def read(self, weight: Weight, part: Part, rows: np.ndarray) -> np.ndarray:
        values = self._read(weight, part, rows)
        if link := self._inputs.get(weight.key):
            values = values.astype(np.float32)
            values *= self._factors(link, weight)
        if (link := self._written.get(weight.key)) and part == weight.parts[-1]:
            factors = self._factors(link, weight)
            factors = np.pad(factors, (part.rows - len(factors), 0), constant_values=1)
            values = values.astype(np.float32, copy=False)
            np.divide(values.T, factors[rows], out=values.T)
        return values

    def adapt(self, weight: Weight, factors: Factors) -> Factors:
        """An adapter's factors for the stored weight, as they must be for the balanced one."""
        a, b = factors
        if link := self._inputs.get(weight.key):
            a = a * self._factors(link, weight)
        if link := self._written.get(weight.key):
            last = self._factors(link, weight)
            b = b / np.pad(last, (len(b) - len(last), 0), constant_values=1)[:, None]
        return Factors(a, b)

    def importance(self, weight: Weight) -> np.ndarray | None:
        """How much the squared error of each column counts, once it is balanced."""
        link = self._inputs.get(weight.key)
        return np.square(self._factors(link, weight)) if link else None

    def _factors(self, link: Link, weight: Weight) -> np.ndarray:
        return self._measured(link, weight.expert if link.by_expert else None)

    def _measure(self, link: Link, expert: int | None) -> np.ndarray:
        total = np.zeros(link.readers[0].columns or 0, np.float32)
        for guide in _guides(link):
            for member in guide.members if expert is None else [replace(guide, expert=expert)]:
                for rows in self._last_section(member):
                    total += _relative_sizes(rows)
        sizes = total / total.mean() if total.any() else total + 1
        # At least 1, so that no activation grows towards float16's limit.
        factors: np.ndarray = _LARGEST / np.clip(sizes, _SMALLEST, _LARGEST)
        return factors

    def _last_section(self, weight: Weight) -> Iterator[np.ndarray]:
        """V, or a gated MLP's linear half. These tell the inputs' sizes better than the others."""
        part, step = weight.parts[-1], _VALUES_AT_A_TIME // (weight.columns or 1) + 1
        for start in range(part.rows - weight.sections[-1], part.rows, step):
            yield self._read(weight, part, np.arange(start, min(start + step, part.rows)))


def _guides(link: Link) -> list[Weight]:
    return [each for each in link.readers if each.format and each.format.codes is Encoding.INT4]


def _relative_sizes(rows: np.ndarray) -> np.ndarray:
    """Each row has scales of its own, so each has an equal say, unless it is empty or broken."""
    sizes = rows.astype(np.float32)
    np.abs(sizes, out=sizes)
    with np.errstate(all="ignore"):
        shares = 1 / np.einsum("ij->i", sizes)
    sound = np.isfinite(shares) & (shares > 0)
    sizes[~sound], shares[~sound] = 0, 0
    total: np.ndarray = np.einsum("ij,i->j", sizes, shares)
    return total
