"""Sizes on a GPU, and the tiles that fit its shared memory."""

from collections.abc import Iterable
from typing import NamedTuple

from octavo.backends import sizes
from octavo.backends.sizes import power_of_two
from octavo.graph import fusion
from octavo.graph.selection import select_for_head
from octavo.graph.sharding import lower
from octavo.spec.config import ModelConfig
from octavo.spec.devices import MIB, Device
from octavo.spec.errors import OctavoError
from octavo.spec.formats import GROUP, Encoding, KVFormat, LayerFormat
from octavo.spec.graph import Graph
from octavo.spec.layers import LayerSpec
from octavo.spec.plan import Plan, Tiles, format_bytes
from octavo.spec.weights import Weight, WeightFormat

LEAST_ROWS = 16  # of a matrix unit's tile
MOST_PROGRAMS = 2048  # that a step's decodes are split into
MOST_CENTRES = 64
SPLIT_ROWS = 2048  # the most that splitting an adapter's inputs makes of a step's rows
COPY_BYTES = 32 * MIB  # of blocks, that go to the host or come from it at a time
MATMUL_ROWS = (16, 32, 64, 128, 256)  # the most tokens for each of its tiles


class Tile(NamedTuple):
    """What a program of the attention kernel holds at a time."""

    rows: int  # (token, query head) pairs
    keys: int
    warps: int
    stages: int

    @property
    def centres(self) -> int:
        """Of centred keys, that it scores in one matmul."""
        return min(max(self.rows, MOST_CENTRES // 2), MOST_CENTRES)


class AttentionTiles(NamedTuple):
    prefill: Tile
    decode: Tile


class MatmulTile(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int
    programs: int  # for each processor, which splitting the inputs is to make


class Chunks(NamedTuple):
    """How a quantized matrix's rows are cut."""

    padded: int  # inputs
    depth: int  # the inputs in a matmul's tile
    words: int  # of 16 bits, which lie together


def chunks(columns: int, format: WeightFormat | None) -> Chunks:
    padded = sizes.round_up(columns, 64)
    depth = 64 if padded % 128 or format is None else 128
    narrow = format and (format.group % 32 == 16 or depth * format.codes.bits < 512)
    return Chunks(padded, depth, 16 if narrow else 32)


def adapters_bytes(graph: Graph, dtype: Encoding) -> int:
    """With the rank that each slot holds."""
    slots = sum(op.lora.slots for op in graph.sites.values() if op.lora)
    return sizes.plain_adapters_bytes(graph, dtype) + 4 * slots


def weights_bytes(table: list[Weight], dtype: Encoding) -> int:
    def padding(columns: int, format: WeightFormat) -> int:
        return (chunks(columns, format).padded - columns) * format.codes.bits // 8

    padded = (
        w.depth * w.rows * padding(w.columns, w.format) for w in table if w.columns and w.format
    )
    return sizes.plain_weights_bytes(table, dtype) + sum(padded)


def rounds_activations(weight: Weight, dtype: Encoding, device: Device) -> bool:
    """Whether a matmul takes 8 bits on both sides: its checkpoint asks, and the chip can."""
    format = weight.format
    if not (format and format.activations and has_matrix_units(device, dtype)):
        return False
    whole = format.group >= (weight.columns or 0) or format.group % 128 == 0
    return whole and format.codes in device.native and not format.zero_points


def matmul_tile(tokens: int, rounds: bool, dtype: Encoding, device: Device) -> MatmulTile | None:
    if not has_matrix_units(device, dtype):
        return MatmulTile(16, 64, 4, 1, 4)
    rows = next((each for each in MATMUL_ROWS if each >= tokens), None)
    if rows is None:
        return MatmulTile(128, 128, 8, 3, 0) if rounds else None
    return MatmulTile(min(rows, 64), 64, 4, 3 if device.on_chip_bytes > 96 * 1024 else 1, 4)


def expert_tile(
    rows: float, format: WeightFormat | None, dtype: Encoding, device: Device
) -> MatmulTile:
    """For experts that get so many rows on average."""
    roomy = device.on_chip_bytes > 160 * 1024
    if not has_matrix_units(device, dtype):
        return MatmulTile(16, 64, 4, 1, 0)
    # Blackwell's tensor memory does not hold such a tile's sums beside decoded weights.
    if rows > 96 and roomy and (format is None or device.isa == "sm_90"):
        return MatmulTile(128, 128, 8, 3, 0)
    return MatmulTile(16 if rows <= 12 else 64, 64, 4, 4 if roomy else 1, 0)


def program(config: ModelConfig, ranks: int, layers: range) -> Graph:
    """Rows are selected late, so that a CUDA graph holds every layer whole."""
    graph = lower(config, ranks, layers, fusion.fuse_attention, fusion.fuse_activation)
    return select_for_head(graph) if layers.stop == config.layers else graph


def padded(head_size: int) -> int:
    return max(power_of_two(head_size), GROUP)


def row_bytes(encoding: Encoding, head_size: int) -> int:
    """A head vector's codes, in whole 16-bit words."""
    return -(-head_size * encoding.bits // 16) * 2


def block_size(wanted: int | None, length: int, seqs: int) -> int:
    return sizes.block_size(wanted or 16, 16, "a GPU")


def pieces(spec: LayerSpec, format: LayerFormat, block_size: int) -> list[sizes.Piece]:
    vectors = sum(row_bytes(each, n) + 2 * each.groups(n) for each, n in format.sides(spec))
    return [(None, block_size * spec.kv_heads * vectors)]


state_bytes = sizes.plain_state_bytes


def state_precision(dtype: Encoding, device: Device) -> str:
    """Of a recurrence's matmuls. TF32 keeps more bits than the model's own activations have."""
    return "tf32" if device.isa.startswith("sm_") and has_matrix_units(device, dtype) else "ieee"


def centre_precision(dtype: Encoding, device: Device) -> str:
    """Of the scores of centres. Three matmuls in TF32 come close to float32."""
    return "tf32x3" if state_precision(dtype, device) == "tf32" else "ieee"


def decode_programs(spec: LayerSpec) -> int:
    """For each part of a decode's context, at least."""
    return spec.kv_heads * -(-spec.heads // (spec.kv_heads * LEAST_ROWS))


def resident_bytes(size: int) -> int:
    return sizes.round_up(size, 2 * MIB)


def decode_rows(plan: Plan) -> int:
    """In the largest step without a prefill."""
    return min(plan.max_num_seqs * (1 + plan.draft_tokens), plan.max_num_batched_tokens)


def decode_tokens(spec: LayerSpec, tile: Tile, drafts: int) -> int:
    """How many of a decode's tokens share a tile, and so each read of the cache."""
    return min(1 + drafts, max(tile.rows * spec.kv_heads // spec.heads, 1))


def graph_rows(tokens: int, decodes: int) -> int:
    """The largest step that is recorded. Its memory is kept apart from that of larger ones."""
    return min(tokens, max(1024 if tokens >= 8192 else 512, decodes))


def head_rows(tokens: int, seqs: int) -> int:
    """The most rows whose logits are held at a time."""
    return min(max(seqs, 64), tokens, 256)


def working_bytes(graph: Graph, tokens: int, seqs: int, dtype: Encoding, device: Device) -> int:
    """An estimate, which errs on the high side. A present GPU's own figure takes its place.

    With speculation, `seqs` counts the drafts too.
    """

    def result(spec: LayerSpec) -> int:
        return spec.width + spec.heads * MOST_CENTRES  # with the scores of centres

    token, logits = sizes.framework_widths(graph, lambda spec: 2 * spec.width + result(spec))
    specs = graph.specs.values()
    split = (result(s) * (2 * seqs + MOST_PROGRAMS // decode_programs(s)) for s in specs)
    sites = graph.sites.values()
    low = max((op.lora.rank * len(op.weight.sections) for op in sites if op.lora), default=0)
    parts = max(split, default=0) + low * max(tokens, SPLIT_ROWS)
    step = tokens * token + parts
    step += (logits + 4 * graph.output.width) * head_rows(tokens, seqs)  # with the sampler's own
    step += graph.output.width * max(seqs - head_rows(tokens, seqs), 0)  # counts for penalties
    packed = (w for w in graph.weights if w.format and w.layer is not None and not w.experts)
    dequantized = max((w.rows * (w.columns or 0) * dtype.bits // 8 for w in packed), default=0)
    in_graphs = 4 * (graph_rows(tokens, seqs) * token // 2 + parts)  # they free at once
    return 4 * step + dequantized + in_graphs


def operands(format: LayerFormat, dtype: Encoding, device: Device) -> LayerFormat:
    """The types in which attention multiplies keys and values. Each holds the codes exactly."""

    def operand(encoding: Encoding, scaled_inside: bool) -> Encoding:
        if dtype is Encoding.FLOAT32 or encoding is Encoding.FLOAT32:
            return Encoding.FLOAT32
        if encoding is Encoding.BFLOAT16 or scaled_inside:  # scales need bfloat16's range
            return Encoding.BFLOAT16 if Encoding.BFLOAT16 in device.native else Encoding.FLOAT32
        return Encoding.FLOAT16

    k, v = format
    return LayerFormat(operand(k, k is Encoding.INT4), operand(v, v.scaled))


def scaling_type(result: Encoding, device: Device) -> Encoding:
    """In which to multiply codes by scales of the result's type. AMD's would emulate bfloat16."""
    fast = device.isa.startswith("sm_") and Encoding.BFLOAT16 in device.native
    return result if fast or result is not Encoding.BFLOAT16 else Encoding.FLOAT32


def has_matrix_units(device: Device, operand: Encoding) -> bool:
    """Triton uses those of the chips that have bfloat16. True float32 does without them."""
    return Encoding.BFLOAT16 in device.native and operand is not Encoding.FLOAT32


def attention_tiles(
    head_size: int, formats: Iterable[LayerFormat], dtype: Encoding, device: Device
) -> AttentionTiles:
    """The largest tiles that fit with every one of the formats."""
    width = padded(head_size)
    pairs = [(each, operands(each, dtype, device)) for each in set(formats)]
    stored = max(encoding.bits for format, _ in pairs for encoding in format)

    def largest(tiles: list[Tile]) -> Tile:
        for tile in tiles:
            if all(_shared_bytes(tile, width, *pair) <= device.on_chip_bytes for pair in pairs):
                return tile
        raise OctavoError(
            f"heads of {head_size} values do not fit the {format_bytes(device.on_chip_bytes)} of "
            f"shared memory that {device.name} has. Pass --device cpu."
        )

    small = [Tile(8 if width > 256 else LEAST_ROWS, 16, 8 if width > 128 else 4, 1)]
    if not all(has_matrix_units(device, each) for _, types in pairs for each in types):
        return AttentionTiles(largest(small), largest(small))
    rows = [each for each in (128, 64, 32) if each * width <= 128 * 128]  # sums are in registers
    if device.isa.startswith("sm_"):
        # Only these chips multiply from shared memory. Elsewhere converted keys take registers.
        roomy = device.isa.startswith(("sm_9", "sm_10")) or all(old == new for old, new in pairs)
        counts = (64, 32) if roomy else (32,)
        stages = 5 if device.isa == "sm_90" and stored <= 8 else 3
        prefill = [Tile(r, k, 8 if r * width > 8192 else 4, stages) for r in rows for k in counts]
        # A decode is bound by memory, and reads 16 KiB of keys at a time. Block numbers take half
        # of the stages, so five keep two tiles in flight.
        most = 2**17 // (width * max(stored, 8))
        decode = [Tile(LEAST_ROWS, keys, 4, 5) for keys in (128, 64, 32, 16) if keys <= most]
    else:
        # Each warp takes 16 rows and converts all the keys for itself, with no copies in flight.
        keys = 32 if device.isa.startswith("gfx9") and width <= 128 else 16
        prefill = [Tile(each, keys, each // 16, 1) for each in rows]
        decode = [Tile(LEAST_ROWS, keys, 2, 1)]
    return AttentionTiles(largest(prefill + small), largest(decode + small))


def _shared_bytes(tile: Tile, width: int, format: LayerFormat, types: LayerFormat) -> int:
    """A bound on what Triton allots: the queries, the codes in flight, converted copies of them
    and the weights; or the matmul for centres; or, at the end, the result on its way out. The
    tiles of an 8-bit copy have no codes in flight, and so take less."""
    operand = max(each.bits for each in types) // 8
    loop = tile.rows * (width + tile.keys) * operand + 16 * tile.keys
    if tile.stages == 1:  # no copies are in flight, so keys and values take turns in one place
        loop += tile.keys * width * operand
    else:
        pairs = zip(format, types, strict=True)
        bits = sum(2 * old.bits + new.bits * (old is not new) for old, new in pairs)
        loop += bits * tile.keys * width // 8
    if format.k.rotated:
        centres = max(tile.rows * tile.centres, (tile.rows + tile.centres) * GROUP)
        loop = max(loop, tile.rows * width * operand + 4 * centres * min(tile.stages, 2))
    return max(loop, 4 * tile.rows * width)


def tiles(
    specs: sizes.Specs, format: KVFormat, block_size: int, dtype: Encoding, device: Device
) -> Tiles:
    """Those of the widest heads."""
    spec = max(specs.values(), key=lambda each: each.head_size)
    found = attention_tiles(spec.head_size, format.layers, dtype, device).prefill
    tokens = -(-found.rows * spec.kv_heads // spec.heads)
    return Tiles(tokens, -(-found.keys // block_size), 1, device.on_chip_bytes)
