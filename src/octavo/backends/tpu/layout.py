"""Sizes on a TPU: of the cache, of the kernel's tiles, and of the steps that are compiled."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from octavo.backends import sizes
from octavo.backends.sizes import round_up
from octavo.graph.fusion import fuse_attention
from octavo.graph.selection import select_for_head
from octavo.graph.sharding import lower
from octavo.spec.batch import INSPECTED_TOKENS
from octavo.spec.config import ModelConfig
from octavo.spec.devices import KIB, MIB, Device
from octavo.spec.errors import OctavoError
from octavo.spec.formats import Encoding, KVFormat, LayerFormat
from octavo.spec.graph import Graph
from octavo.spec.ops import LayerSpec
from octavo.spec.plan import Plan, Tiles, format_bytes
from octavo.spec.weights import Weight, WeightFormat

LANES = 128
SUBLANES = 16  # of bfloat16
_TILE = 512  # the most rows of queries, and keys unless a page has more, in one matmul
_TABLE_BYTES = 896 * KIB  # of the 1 MiB of scalar memory that every generation has
_MOST_VMEM = 48 * MIB  # XLA prefetches weights into what the kernel leaves
_MOST_HEADS = 16
_FEWEST_TOKENS = 16
_MOST_LOGITS_ROWS = 256


class Bucket(NamedTuple):
    """The size that a step is padded to."""

    tokens: int
    requests: int

    @property
    def logits_rows(self) -> int:
        """The rows that get their logits at a time."""
        return min(self.requests, _MOST_LOGITS_ROWS)

    @property
    def writes_pages(self) -> bool:
        """Not if a full step of decodes would scatter about as many tokens as it has in all."""
        return self.tokens > max(self.requests, _FEWEST_TOKENS)


def program(config: ModelConfig, ranks: int, layers: range) -> Graph:
    """XLA fuses all else by itself."""
    return lower(config, ranks, layers, fuse_attention, select_for_head)


def buckets(plan: Plan) -> list[Bucket]:
    """In order, so that the first that holds a step is the smallest."""
    tokens = _ladder(_FEWEST_TOKENS, 2, _most_tokens(plan.max_num_batched_tokens))
    requests = _ladder(8, 4, plan.max_num_seqs)
    return [
        Bucket(count, each)
        for count in tokens
        for fewer, each in zip([0, *requests], requests, strict=False)
        if fewer < count
    ]


def _ladder(low: int, factor: int, high: int) -> list[int]:
    return [high] if low >= high else [low, *_ladder(low * factor, factor, high)]


def _most_tokens(tokens: int) -> int:
    return min(max(_power_of_two(tokens), _FEWEST_TOKENS), round_up(tokens, _TILE))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def block_size(wanted: int | None, length: int, seqs: int) -> int:
    """The block tables of a step have to fit scalar memory, so long contexts take large pages."""

    def most_seqs(page: int) -> int:
        return _TABLE_BYTES // 4 // (-(-length // page) + 2)

    least = next((page for page in _ladder(16, 2, 4096) if most_seqs(page) >= seqs), None)
    page = wanted or max(least or 4096, LANES)
    if page != (aligned := max(_power_of_two(page), SUBLANES)):
        raise OctavoError(f"--block-size must be a power of two from 16 on a TPU. Pass {aligned}.")
    if most_seqs(page) < seqs:
        fixes = [f"--block-size {least}"] * bool(least)
        fixes += [f"--max-num-seqs {most_seqs(page)}"] * bool(most_seqs(page))
        fixes.append(f"--max-model-len {(_TABLE_BYTES // 4 // seqs - 2) * page}")
        raise OctavoError(
            f"the block tables of {seqs:,} sequences of {length:,} tokens, in blocks of {page}, do "
            f"not fit a TPU's scalar memory. Pass {' or '.join(fixes)}."
        )
    return page


class Page(NamedTuple):
    """The keys, or the values, of one block of one layer. All is in 32-bit words.

    A word of codes holds one channel of consecutive tokens, as the chip packs narrow types. A word
    of scales holds one token's for two consecutive groups of channels. The shapes are among the
    few that XLA neither pads nor copies whole to scatter into them.
    """

    encoding: Encoding
    tokens: int
    heads: int
    head_size: int

    @property
    def name(self) -> str:
        """Of the store that holds all such pages."""
        return f"{self.encoding.value} {self.heads}x{self.head_size}"

    @property
    def bytes(self) -> int:
        return 4 * (math.prod(self.codes) + math.prod(self.scales))

    @property
    def width(self) -> int:
        return head_width(self.head_size)

    @property
    def fold(self) -> int:
        """Where a head would end within a register, the page's second half lies beside it."""
        return 2 if self.width % LANES else 1

    @property
    def packed(self) -> int:
        """The tokens in a word."""
        return 32 // self.encoding.bits

    @property
    def groups(self) -> int:
        return self.encoding.groups(self.head_size)

    @property
    def rows(self) -> int:
        return self.tokens // self.packed // self.fold

    @property
    def codes(self) -> tuple[int, int]:
        """[row, head * fold * width]"""
        return max(self.rows, 2), self.heads * self.fold * self.width

    @property
    def part(self) -> int:
        """The tokens whose scales lie together, in the order [pair of groups, token]."""
        return min(self.tokens, LANES)

    @property
    def scales(self) -> tuple[int, int, int]:
        """[tile, row, lane], with the same number of tiles for each part."""
        rows = -(-round_up(self.heads * self.groups, 2) // 2 * self.part // LANES)
        height = math.gcd(rows, 8)
        return self.tokens // self.part * rows // height, height, LANES


def head_width(head_size: int) -> int:
    return round_up(head_size, LANES // 2)


def pages(spec: LayerSpec, format: LayerFormat, block_size: int) -> tuple[Page, ...]:
    return tuple(Page(each, block_size, spec.kv_heads, spec.head_size) for each in format)


def pieces(spec: LayerSpec, format: LayerFormat, block_size: int) -> list[sizes.Piece]:
    return [(page, page.bytes) for page in pages(spec, format, block_size)]


def tiles(
    specs: sizes.Specs, format: KVFormat, block_size: int, dtype: Encoding, device: Device
) -> Tiles:
    """The largest that fit vector memory in every layer. The context's length plays no part."""
    limit, shapes = min(device.on_chip_bytes * 3 // 4, _MOST_VMEM), set(specs.values())
    for each in _candidates(shapes, block_size, limit):
        needed = max(vmem_bytes(spec, format, block_size, each, device) for spec in shapes)
        if needed <= limit:
            return each
    fix = "Pass --device reference"
    if block_size > LANES:
        fix = f"Pass --block-size {LANES}, with fewer or shorter sequences if need be"
    raise OctavoError(
        f"attention over blocks of {block_size} tokens needs {format_bytes(needed)} of vector "
        f"memory, and may take {format_bytes(limit)} on a {device.name}. {fix}."
    )


def _candidates(specs: Collection[LayerSpec], block_size: int, limit: int) -> Iterator[Tiles]:
    group = max(spec.heads // spec.kv_heads for spec in specs)
    common = math.gcd(*(spec.kv_heads for spec in specs))
    for side in (_TILE, _TILE // 2, _TILE // 4):
        queries = max(_power_of_two(side // group + 1) // 2, SUBLANES)
        for heads in range(min(common, _MOST_HEADS), 0, -1):
            if common % heads == 0:
                yield Tiles(queries, max(side // block_size, 1), heads, limit)


def vmem_bytes(
    spec: LayerSpec, format: KVFormat, block_size: int, tiles: Tiles, device: Device
) -> int:
    """A bound on what any layer's kernel takes: buffers, and values that spill from registers."""
    rows, keys = tiles.queries * spec.heads // spec.kv_heads, tiles.pages * block_size
    lanes = round_up(spec.head_size, LANES)

    def buffers(encoding: Encoding) -> int:
        page = Page(encoding, block_size, spec.kv_heads, spec.head_size)
        height, row = page._replace(heads=tiles.heads).codes
        return 8 * tiles.pages * (round_up(height, 8) * row + page.scales[0] * 8 * LANES)

    paged = max(buffers(k) + buffers(v) for k, v in set(format.layers))
    # Two buffers of queries, two of outputs, the sums, and the softmax's maxima and totals.
    state = 4 * tiles.heads * rows * (5 * lanes + 2 * LANES)
    # For these two, the compiler spills far more of a float32 matmul over wide heads.
    scores = 32 if device.isa in ("v5e", "v6e") and lanes > LANES else 6
    spills = 4 * (scores * rows * keys + 8 * (rows + keys) * lanes)
    return paged + state + spills


class Grid(NamedTuple):
    """How a quantized matrix lies in 32-bit words."""

    format: WeightFormat
    rows: int
    columns: int

    @property
    def groups(self) -> int:
        return self.format.groups(self.columns)

    @property
    def group(self) -> int:
        return min(self.format.group, self.columns)

    @property
    def stride(self) -> int:
        """What zeros pad a group to, so that tiles of whole registers hold whole groups."""
        return round_up(self.group, LANES if self.group > LANES and self.groups > 1 else SUBLANES)

    @property
    def words(self) -> tuple[int, int]:
        """[word, row], in whole registers."""
        count = self.groups * self.stride * self.format.codes.bits // 32
        return round_up(count, 8), round_up(self.rows, LANES)


def weights_bytes(table: list[Weight], dtype: Encoding) -> int:
    size = sizes.plain_weights_bytes(table, dtype)
    for weight in table:
        if (format := weight.format) and (columns := weight.columns):
            plain = weight.rows * -(-columns * format.codes.bits // 8)
            size += 4 * math.prod(Grid(format, weight.rows, columns).words) - plain
    return size


def working_bytes(graph: Graph, tokens: int, seqs: int, dtype: Encoding, device: Device) -> int:
    """A bound on a step's arrays, which are float32 between matmuls."""

    def attention(spec: LayerSpec) -> int:
        return sum(spec.sections) + 2 * spec.heads * round_up(spec.head_size, LANES)

    token, logits = sizes.framework_widths(graph, attention)
    sampled = logits + 5 * graph.output.width  # one set of logits is the other step's in flight
    step = _most_tokens(tokens) * token + min(seqs, _MOST_LOGITS_ROWS) * sampled
    watched = graph.output.layer * max(sum(spec.sections) for spec in graph.specs.values())
    inspection = INSPECTED_TOKENS * (token + watched + 2 * logits)
    # A quantized matmul widens its scales and zero points first. Few groups are below 32 columns.
    factors = (2 * each.rows * (each.columns or 0) // 32 for each in graph.weights if each.format)
    return 4 * (max(step, inspection) + max(factors, default=0))


def resident_bytes(size: int) -> int:
    return size
