"""Sizes on a TPU: of the cache, the weights, attention's tiles, and the steps that are compiled."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple, cast

from octavo.backends import sizes
from octavo.backends.sizes import power_of_two, round_up
from octavo.backends.tpu.grid import Grid, for_kernel, vector_shape
from octavo.backends.tpu.pages import LANES, SUBLANES, Page, lone_pages, pages_of
from octavo.graph.fusion import fuse_attention
from octavo.graph.selection import select_for_head
from octavo.graph.sharding import lower
from octavo.spec.adapters import Lora
from octavo.spec.batch import INSPECTED_TOKENS, MOST_SNAPSHOTS
from octavo.spec.config import ModelConfig
from octavo.spec.devices import KIB, MIB, Device
from octavo.spec.errors import OctavoError
from octavo.spec.formats import Encoding, KVFormat, LayerFormat
from octavo.spec.graph import Graph
from octavo.spec.layers import LayerSpec, RecurrenceSpec, StateSpec
from octavo.spec.ops import Embed, Matmul
from octavo.spec.plan import Plan, Tiles, format_bytes
from octavo.spec.weights import Weight

_TILE = 512  # the most rows of queries, and keys unless a page has more, in one matmul
_TABLE_BYTES = 896 * KIB  # of the 1 MiB of scalar memory that every generation has
_BESIDE_TABLE = 10  # words there for each sequence: its bounds, and the table of any 8-bit copies
_MOST_VMEM = 48 * MIB  # XLA prefetches weights into what the kernel leaves
_MOST_HEADS = 16
_STATE_TILE = 64  # tokens
_STATE_CELLS = 2**17  # of the states that a program of the recurrence holds
_FEWEST_TOKENS = 16
_MOST_LOGITS_ROWS = 256
ADAPTER_TOKENS = 256  # that adapters take at a time


class Bucket(NamedTuple):
    """The size that a step is padded to."""

    tokens: int
    requests: int
    drafts: int = 0  # the most tokens that a decode has beside its first

    @property
    def decode_rows(self) -> int:
        """In a full step of decodes."""
        return max(min(self.requests * (1 + self.drafts), self.tokens), self.requests)

    @property
    def logits_rows(self) -> int:
        """The rows that get their logits at a time."""
        return min(self.decode_rows, _MOST_LOGITS_ROWS)

    @property
    def writes_pages(self) -> bool:
        """Not if a full step of decodes would scatter about as many tokens as it has in all."""
        return self.tokens > max(self.decode_rows, _FEWEST_TOKENS)

    @property
    def state_tile(self) -> int:
        """The tokens that the recurrence takes at a time. A decode pays for a whole tile."""
        return min(self.tokens, _STATE_TILE) if self.writes_pages else _FEWEST_TOKENS


class SiteShape(NamedTuple):
    slots: int
    rank: int  # in whole registers
    inputs: int
    sections: tuple[int, ...]


def program(config: ModelConfig, ranks: int, layers: range) -> Graph:
    """XLA fuses all else by itself."""
    return lower(config, ranks, layers, fuse_attention, select_for_head)


def buckets(plan: Plan) -> list[Bucket]:
    """In order, so that the first that holds a step is the smallest."""
    tokens = _ladder(_FEWEST_TOKENS, 2, _most_tokens(plan.max_num_batched_tokens))
    requests = _ladder(8, 4, plan.max_num_seqs)
    return [
        Bucket(count, each, plan.draft_tokens)
        for count in tokens
        for fewer, each in zip([0, *requests], requests, strict=False)
        if fewer < count
    ]


def hidden_counts(plan: Plan) -> list[int]:
    """What the rows whose hidden states are wanted are padded to, in order."""
    return _ladder(_FEWEST_TOKENS, 2, _most_tokens(plan.max_num_batched_tokens))


def _ladder(low: int, factor: int, high: int) -> list[int]:
    return [high] if low >= high else [low, *_ladder(low * factor, factor, high)]


def _most_tokens(tokens: int) -> int:
    return min(max(power_of_two(tokens), _FEWEST_TOKENS), round_up(tokens, _TILE))


def block_size(wanted: int | None, length: int, seqs: int) -> int:
    """The block tables of a step have to fit scalar memory, so long contexts take large pages."""

    def most_seqs(page: int) -> int:
        return _TABLE_BYTES // 4 // (-(-length // page) + _BESIDE_TABLE)

    least = next((page for page in _ladder(16, 2, 4096) if most_seqs(page) >= seqs), None)
    page = wanted or max(least or 4096, LANES)
    if page != (aligned := max(power_of_two(page), SUBLANES)):
        raise OctavoError(f"--block-size must be a power of two from 16 on a TPU. Pass {aligned}.")
    if most_seqs(page) < seqs:
        fixes = [f"--block-size {least}"] * bool(least)
        fixes += [f"--max-num-seqs {most_seqs(page)}"] * bool(most_seqs(page))
        longest = (_TABLE_BYTES // 4 // seqs - _BESIDE_TABLE) * page
        fixes += [f"--max-model-len {longest}"] * (longest > 0)
        raise OctavoError(
            f"the block tables of {seqs:,} sequences of {length:,} tokens, in blocks of {page}, do "
            f"not fit a TPU's scalar memory. Pass {' or '.join(fixes)}."
        )
    return page


def pieces(spec: LayerSpec, format: LayerFormat, block_size: int) -> list[sizes.Piece]:
    """The keys' codes and scales, then the values'. A kind is a store, and one of its arrays."""
    return [
        ((page.name, array), 4 * math.prod(shape))
        for page in lone_pages(spec, format, block_size)
        for array, shape in enumerate((page.codes, page.scales))
    ]


def state_bytes(spec: StateSpec, dtype: Encoding) -> int:
    heads, _, keys, values = spec.recurrence or (0, 0, 0, 0)
    matrices = heads * round_up(values, 256 // dtype.bits) * round_up(keys, LANES)
    return 4 * spec.history * round_up(spec.channels, LANES) + matrices * dtype.bits // 8


def recurrent_heads(spec: RecurrenceSpec) -> int:
    """How many a program takes. They share one key head."""
    group, cells = spec.heads // spec.key_heads, spec.value_size * round_up(spec.key_size, LANES)
    return max(n for n in range(1, group + 1) if group % n == 0 and (n - 1) * cells < _STATE_CELLS)


def tiles(
    specs: sizes.Specs, format: KVFormat, block_size: int, dtype: Encoding, device: Device
) -> Tiles:
    """The largest that fit vector memory in every layer. The context's length plays no part."""
    limit = min(device.on_chip_bytes * 3 // 4, _MOST_VMEM)
    pages = pages_of(specs, format, block_size)
    layers = {(spec, pages[i] + pages.get(~i, ())) for i, spec in specs.items()}
    for each in _candidates(set(specs.values()), block_size, limit):
        needed = max(vmem_bytes(*layer, each, device) for layer in layers)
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
    # Rows come in whole registers. The many heads of a latent fill them with fewer tokens.
    least = max(SUBLANES // math.gcd(s.heads * bool(s.rope_size) or 1, SUBLANES) for s in specs)
    for side in (_TILE, _TILE // 2, _TILE // 4):
        queries = max(power_of_two(side // group + 1) // 2, least)
        for heads in range(min(common, _MOST_HEADS), 0, -1):
            if common % heads == 0:
                yield Tiles(queries, max(side // block_size, 1), heads, limit)


def fine_pages(tiles: Tiles, block_size: int) -> int:
    """In a chunk of an 8-bit copy, of which a decode needs 80 keys."""
    return min(max(LANES // block_size, 1), tiles.pages)


def vmem_bytes(spec: LayerSpec, pages: tuple[Page, ...], tiles: Tiles, device: Device) -> int:
    """A bound on what a layer's kernel takes: buffers, and values that spill from registers.

    The pages are of its keys and values, and then of any copy's.
    """
    group, lanes = spec.heads // spec.kv_heads, round_up(spec.head_size, LANES)
    rows, keys = tiles.queries * group, tiles.pages * pages[0].tokens

    def buffers(page: Page) -> int:
        codes = round_up(page.codes[1], 8) * page._replace(heads=tiles.heads).lanes
        return 8 * (codes + math.prod(page.scales))  # Mosaic pads no power of two of rows

    chunks = tiles.pages * sum(map(buffers, pages[:2]))
    chunks += fine_pages(tiles, pages[0].tokens) * sum(map(buffers, pages[2:]))

    # Two buffers of queries, two of outputs, the sums, and the softmax's maxima and totals.
    state = 4 * tiles.heads * rows * (5 * lanes + 2 * LANES + 2 * round_up(spec.rope_size, LANES))
    if pages[0].encoding.rotated and not spec.rope_size:
        # For centres: two buffers of terms, the scores, and the waves for a million positions.
        state += 4 * tiles.heads * rows * (2 * lanes + LANES) + 8 * 3 * LANES * lanes
    sinks = 8 * tiles.heads * math.lcm(group, 8) * LANES
    # For these two, the compiler spills far more of a float32 matmul over wide heads.
    scores = lanes // 8 if device.isa in ("v5e", "v6e") and lanes > LANES else 6
    spills = 4 * (scores * rows * keys + 8 * (rows + keys) * lanes)
    return chunks + state + sinks + spills


def site_shape(op: Matmul | Embed) -> SiteShape:
    (_, slots, rank), weight = cast(Lora, op.lora), op.weight
    if isinstance(op, Embed):
        return SiteShape(slots, round_up(rank, 8), weight.rows, (weight.columns or 0,))
    return SiteShape(slots, round_up(rank, 8), weight.columns or 0, weight.sections)


def adapters_bytes(graph: Graph, dtype: Encoding) -> int:
    return sum(site_shape(op).slots * _slot_bytes(op, dtype) for op in graph.sites.values())


def _slot_bytes(op: Matmul | Embed, dtype: Encoding) -> int:
    _, rank, inputs, sections = site_shape(op)
    return rank * (len(sections) * inputs + sum(sections)) * dtype.bits // 8 + 4


def _adapting_bytes(graph: Graph, tokens: int, dtype: Encoding) -> int:
    """An adapter on its way into a slot, and a visit's rows and factors."""

    def visit(op: Matmul | Embed) -> int:
        _, rank, inputs, sections = site_shape(op)
        rows = min(tokens, ADAPTER_TOKENS) + max(rank, LANES)
        return 4 * rows * (len(sections) * inputs + sum(sections))

    sites = graph.sites.values()
    return sum(_slot_bytes(op, dtype) for op in sites) + max(map(visit, sites), default=0)


def weights_bytes(table: list[Weight], dtype: Encoding) -> int:
    def size(weight: Weight) -> int:
        if not for_kernel(weight):
            return sizes.plain_weight_bytes(weight, dtype)
        shapes = Grid.of(weight, dtype).shapes if weight.columns else (vector_shape(weight.rows),)
        return 4 * weight.depth * sum(math.prod(each) for each in shapes if each)

    return sum(map(size, table))


def working_bytes(graph: Graph, tokens: int, seqs: int, dtype: Encoding, device: Device) -> int:
    """A bound on a step's arrays, which are float32 between matmuls.

    With speculation, `seqs` counts the drafts too.
    """

    def attention(spec: LayerSpec) -> int:
        return sum(spec.sections) + 2 * spec.heads * round_up(spec.head_size, LANES)

    token, logits = sizes.framework_widths(graph, attention)
    sampled = logits + 5 * graph.output.width  # one set of logits is the other step's in flight
    rows = (each.history * each.channels for each in graph.states.values())
    gathered = 2 * (1 + MOST_SNAPSHOTS) * seqs * max(rows, default=0)  # by a convolution
    step = _most_tokens(tokens) * token + gathered + min(seqs, _MOST_LOGITS_ROWS) * sampled
    if graph.head is None:  # the hidden states of two steps in flight
        step += 2 * _most_tokens(tokens) * graph.output.width
    watched = graph.output.layer * max(sum(spec.sections) for spec in graph.specs.values())
    inspection = INSPECTED_TOKENS * (token + watched + 2 * logits)
    return 4 * max(step, inspection) + _adapting_bytes(graph, _most_tokens(tokens), dtype)


def resident_bytes(size: int) -> int:
    return size
