"""Sizes on a TPU: of the cache, of the kernel's tiles, and of the steps that are compiled.

A token's row in the cache holds each head's key and then its value. The two fill whole registers
between them, so a head of 64 values is not padded to 128 lanes, whatever the number of heads.
"""

from collections.abc import Iterator
from typing import NamedTuple

from octavo.backends import sizes
from octavo.backends.sizes import round_up
from octavo.spec.config import ModelConfig
from octavo.spec.devices import KIB, MIB, Device
from octavo.spec.errors import OctavoError
from octavo.spec.formats import Encoding, KVFormat, LayerFormat
from octavo.spec.plan import Plan, Tiles, format_bytes

LANES = 128
SUBLANES = 16  # of bfloat16
_TILE = 512  # the most rows of queries, and keys unless a page has more, in one product
_TABLE_BYTES = 896 * KIB  # of the 1 MiB of scalar memory that every generation has
_MOST_VMEM = 48 * MIB  # XLA prefetches weights into what the kernel leaves
_MOST_HEADS = 16
_MOST_PICKS = 256

weights_bytes = sizes.plain_weights_bytes


class Bucket(NamedTuple):
    """The size that a step is padded to."""

    tokens: int
    requests: int

    @property
    def picks(self) -> int:
        """The rows that get their logits at a time."""
        return min(self.requests, _MOST_PICKS)


def buckets(plan: Plan) -> list[Bucket]:
    """In order, so that the first that holds a step is the smallest."""
    tokens = _ladder(16, 2, _most_tokens(plan.max_num_batched_tokens))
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
    return min(max(_power_of_two(tokens), 16), round_up(tokens, _TILE))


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
        mends = [f"--block-size {least}"] * bool(least)
        mends += [f"--max-num-seqs {most_seqs(page)}"] * bool(most_seqs(page))
        mends.append(f"--max-model-len {(_TABLE_BYTES // 4 // seqs - 2) * page}")
        raise OctavoError(
            f"the block tables of {seqs:,} sequences of {length:,} tokens, in blocks of {page}, do "
            f"not fit a TPU's scalar memory. Pass {' or '.join(mends)}."
        )
    return page


def head_lanes(head_size: int) -> int:
    """What a head's key and value take of a row. Each starts its half."""
    return round_up(2 * head_size, LANES)


def operand_lanes(head_size: int) -> int:
    """The whole registers that cover a key from the head's start, or a value from its end."""
    return round_up(head_lanes(head_size) // 2, LANES)


def scale_rows(kv_heads: int, block_size: int) -> int:
    """Of one page, padded as XLA would. A row has the scales of 128 keys or values of one head:
    with longer rows, XLA would copy them all to scatter into them."""
    rows = 2 * kv_heads * -(-block_size // LANES)
    return min(_power_of_two(rows), round_up(rows, 8))


def block_bytes(config: ModelConfig, format: LayerFormat, block_size: int) -> int:
    codes = block_size * config.kv_heads * head_lanes(config.head_size) // 2
    scales = 2 * LANES * scale_rows(config.kv_heads, block_size)
    return sum(codes * each.bits // 8 + scales * each.scaled for each in format)


def tiles(config: ModelConfig, format: KVFormat, block_size: int, device: Device) -> Tiles:
    """The largest that fit vector memory. The length of the context plays no part."""
    encoding = max((each for layer in format.layers for each in layer), key=lambda e: e.bits)
    limit = min(device.on_chip_bytes * 3 // 4, _MOST_VMEM)
    for each in _candidates(config, block_size, limit):
        if (needed := vmem_bytes(config, encoding, block_size, each, device)) <= limit:
            return each
    mend = "Pass --device reference"
    if block_size > LANES:
        mend = f"Pass --block-size {LANES}, with fewer or shorter sequences if need be"
    raise OctavoError(
        f"attention over blocks of {block_size} tokens needs {format_bytes(needed)} of vector "
        f"memory, and may take {format_bytes(limit)} on a {device.name}. {mend}."
    )


def _candidates(config: ModelConfig, block_size: int, limit: int) -> Iterator[Tiles]:
    group = config.heads // config.kv_heads
    for side in (_TILE, _TILE // 2, _TILE // 4):
        queries = max(_power_of_two(side // group + 1) // 2, SUBLANES)
        for heads in range(min(config.kv_heads, _MOST_HEADS), 0, -1):
            if config.kv_heads % heads == 0:
                yield Tiles(queries, max(side // block_size, 1), heads, limit)


def vmem_bytes(
    config: ModelConfig, encoding: Encoding, block_size: int, tiles: Tiles, device: Device
) -> int:
    """A bound on what the kernel takes: its buffers, and the values that spill from registers."""
    rows, keys = tiles.queries * config.heads // config.kv_heads, tiles.pages * block_size
    lanes = operand_lanes(config.head_size)
    pages = 2 * keys * tiles.heads * head_lanes(config.head_size) * encoding.bits // 8
    scales = 8 * tiles.pages * LANES * round_up(scale_rows(config.kv_heads, block_size), 8)
    # Two buffers of queries, two of outputs, the sums, and the softmax's maxima and totals.
    state = 4 * tiles.heads * rows * (5 * lanes + 2 * LANES)
    # For these two, the compiler spills far more of a float32 product over wide heads.
    scores = 32 if device.isa in ("v5e", "v6e") and lanes > LANES else 6
    spills = 4 * (scores * rows * keys + 8 * (rows + keys) * lanes)
    return pages + scales * encoding.scaled + state + spills


def working_bytes(
    config: ModelConfig, tokens: int, seqs: int, dtype: Encoding, device: Device
) -> int:
    """A bound on a step's arrays, which are float32 between products."""
    heads = config.heads * operand_lanes(config.head_size)
    layer = 4 * config.hidden_size + 2 * config.qkv_size + 2 * heads + 3 * config.mlp_size
    logits = min(seqs, _MOST_PICKS) * config.vocab_size
    return 4 * (_most_tokens(tokens) * layer + 5 * logits)


def resident_bytes(size: int) -> int:
    return size
