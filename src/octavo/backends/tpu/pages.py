"""How a block's keys and values lie in 32-bit words. Planning reads this without JAX."""

import math
from typing import NamedTuple

from octavo.backends.sizes import Specs, round_up
from octavo.spec.formats import Encoding, KVFormat, LayerFormat, layer_of
from octavo.spec.layers import LayerSpec

LANES = 128
SUBLANES = 16  # of bfloat16


class Page(NamedTuple):
    """The keys, or the values, of one block of one layer.

    A word of codes holds one channel of consecutive tokens, as the chip packs narrow types. A word
    of scales holds one token's for two consecutive groups of channels. The shapes are among the
    few that XLA neither pads nor copies whole to scatter into them.

    Pages with other heads may share its store, so that cache groups can overlie, and int8 shares
    int4's. Each is then cut into slabs of codes and tiles of scales, of the largest sizes that
    divide them all.
    """

    encoding: Encoding
    tokens: int
    heads: int
    head_size: int
    common_lanes: int = 0  # divides the codes of all in its store
    common_height: int = 0  # and this their scales
    common_rows: int = 0  # of their slabs

    @property
    def name(self) -> str:
        """Of its store."""
        family = "integers" if self.encoding.rotated else self.encoding.value
        return family + ", folded" * bool(self.width % LANES)

    @property
    def width(self) -> int:
        return round_up(self.head_size, LANES // 2)

    @property
    def fold(self) -> int:
        """The parts of its tokens that lie side by side."""
        return self.tokens // self.packed // self.rows

    @property
    def packed(self) -> int:
        """The tokens in a word."""
        return 32 // self.encoding.bits

    @property
    def groups(self) -> int:
        return self.encoding.groups(self.head_size)

    @property
    def rows(self) -> int:
        """It is folded in two where a head would end within a register, and again to be as low as
        the others in its store."""
        own = self.tokens // self.packed // (2 if self.width % LANES else 1)
        return min(own, self.common_rows or own)

    @property
    def lanes(self) -> int:
        """In the order [head, fold, width]."""
        return self.heads * self.fold * self.width

    @property
    def codes(self) -> tuple[int, int, int]:
        """[slab, row, lane]"""
        lanes = math.gcd(self.lanes, self.common_lanes)
        return self.lanes // lanes, max(self.rows, 2), lanes

    @property
    def part(self) -> int:
        """The tokens whose scales lie together, in the order [pair of groups, token]."""
        return min(self.tokens, LANES)

    @property
    def scales(self) -> tuple[int, int, int]:
        """[tile, row, lane], with the same number of tiles for each part."""
        rows = -(-round_up(self.heads * self.groups, 2) // 2 * self.part // LANES)
        height = math.gcd(rows, 8, self.common_height)
        return self.tokens // self.part * rows // height, height, LANES


def lone_pages(spec: LayerSpec, format: LayerFormat, block_size: int) -> tuple[Page, ...]:
    """Of keys and of values, as if no others shared their stores. That changes no size."""
    return tuple(Page(each, block_size, spec.kv_heads, size) for each, size in format.sides(spec))


def pages_of(specs: Specs, format: KVFormat, block_size: int) -> dict[int, tuple[Page, ...]]:
    """Of each of `KVFormat.parts`."""
    parts = format.parts(specs).items()
    lone = {i: lone_pages(specs[layer_of(i)], each, block_size) for i, each in parts}
    distinct = {page for sides in lone.values() for page in sides}

    def cut(page: Page) -> Page:
        sharers = [each for each in distinct if each.name == page.name]
        rows = min(each.codes[1] for each in sharers)
        return page._replace(
            common_rows=rows,
            common_lanes=math.gcd(*(each._replace(common_rows=rows).lanes for each in sharers)),
            common_height=math.gcd(*(each.scales[1] for each in sharers)),
        )

    shared = {page: cut(page) for page in distinct}
    return {layer: tuple(shared[page] for page in sides) for layer, sides in lone.items()}
