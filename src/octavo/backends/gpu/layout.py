"""Sizes on a GPU, where tensors are dense."""

from octavo.backends import sizes

block_bytes = sizes.plain_block_bytes
weights_bytes = sizes.plain_weights_bytes
working_bytes = sizes.framework_working_bytes
tiles = sizes.no_tiles


def block_size(wanted: int | None, length: int, seqs: int) -> int:
    return sizes.block_size(wanted or 16, 16, "a GPU")  # the least side of a matrix unit's tile


def resident_bytes(size: int) -> int:
    return sizes.round_up(size, 2 * 2**20)
