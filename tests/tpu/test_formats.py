"""The back end alone, with quantized weights and mixed caches, against the reference back end."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from models.matrix import MODELS
from support import random_tokens
from tpu.rig import case, heads, plan_for

from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.reference.backend import ReferenceBackend
from octavo.backends.reference.weights import dequantize
from octavo.backends.tpu import backend as tpu
from octavo.backends.tpu import matmul, matrices
from octavo.backends.tpu.grid import Grid
from octavo.checkpoint.tensors import open_weights
from octavo.graph.sharding import weight_table
from octavo.planning.prepare import prepare
from octavo.spec.batch import NO_TOKEN, Batch, LogitsRequest, Penalties, SamplingMetadata, Segment
from octavo.spec.cache import CacheGroup
from octavo.spec.formats import Encoding, KVFormat, LayerFormat, LayerScales
from octavo.spec.options import EngineOptions
from octavo.spec.rank import Rank
from octavo.spec.weights import Quantized, Role, WeightFormat

FLAGS = {
    "device": "tpu-v6e",
    "interpret": True,
    "dtype": "float32",
    "block_size": 16,
    "num_gpu_blocks_override": 5,
    "max_model_len": 64,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,
}
SEGMENTS = [Segment(0, 19, [[4, 2]]), Segment(0, 4, [[1]])]
# With these tokens no rounding of a key or value is so near a tie that the back ends could differ.
BATCH = Batch(
    random_tokens(23, seed=1),
    SEGMENTS,
    [LogitsRequest(row, SamplingMetadata()) for row in (0, 18, 20, 22)],
)


def _load(model, spoil=None, **flags):
    """A plan, and the TPU and reference back ends with their weights."""
    source, plan = prepare(EngineOptions(str(model), **FLAGS | flags))
    read = open_weights(source, plan.config, flags.get("load_format") == "dummy")
    backends = [create(plan, Rank.whole(plan)) for create in (tpu.create, ReferenceBackend)]
    for each in backends:
        each.load(weight_table(plan.config), spoil(read) if spoil else read)
    return plan, backends


def _for_groups(plan, batch):
    def tables(table):
        return [[block + 5 * group for block in table] for group in range(len(plan.groups))]

    segments = [each._replace(block_tables=tables(*each.block_tables)) for each in batch.segments]
    return replace(batch, segments=segments)


def _compare(plan, backends, tolerance=1e-4):
    for each in backends:
        each.allocate(plan)
    got, wanted = (each.inspect(_for_groups(plan, BATCH), heads=True) for each in backends)
    for ours, theirs in zip([got.logits, *got.heads], [wanted.logits, *wanted.heads], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


@pytest.mark.parametrize("ranks", [case(6, quick=False), case(2, quick=True)])
def test_each_layer_has_its_own_formats_and_static_scales(random_model, ranks):
    plan, backends = _load(random_model(num_hidden_layers=3), tensor_parallel_size=ranks)
    backends[0].allocate(plan)
    first = jax.tree.leaves(backends[0].state)
    outer = LayerFormat(Encoding.E4M3, Encoding.INT4)
    format = KVFormat((outer, LayerFormat(Encoding.FLOAT32, Encoding.E4M3), outer))
    one = (1.0, 1.0)  # 0.002 makes values saturate
    scales = LayerScales((0.002, 0.3), one), LayerScales(one, (3, 0.002)), LayerScales((7, 1), one)
    groups = *plan.groups, CacheGroup(64, (~0, ~2))
    _compare(replace(plan, kv_format=format, kv_scales=scales, groups=groups, blocks=9), backends)
    assert all(each.is_deleted() for each in first)
    assert backends[0].cache_report()[:2] == (format, 10)


@pytest.mark.parametrize(
    ("ranks", "name"), [case(1, "float32", quick=True), case(2, "k=float16,v=int8", quick=False)]
)
def test_steps_in_flight_carry_their_tokens_and_penalize_them(random_model, ranks, name):
    """The reference is told each token. Scoring a prompt puts the draws in a later chunk of the
    head, and the third sequence hits a block of the first and is cut within its pages."""
    flags = {"tensor_parallel_size": ranks, "kv_cache_dtype": name, "num_gpu_blocks_override": 9}
    plan, (ours, reference) = _load(random_model(), **flags | {"max_model_len": 80})
    first = random_tokens(19, seed=2)
    known = [first, random_tokens(4, seed=3), first[:16] + random_tokens(50, seed=4)]
    prompts, tables = list(map(len, known)), [[4, 2], [1], [4, 9, 3, 7, 5]]
    steps = [
        [(0, 0, 19), (1, 0, 4)],
        [(2, 16, 21), (1, 4, 1), (0, 19, 1)],
        [(0, 20, 1), (2, 37, 29), (1, 5, 1)],
    ]
    for each in (ours, reference):
        each.allocate(plan)
    handles, wanted, indexes = [], [], {}
    for step in steps:
        ahead, told, earlier = Batch(), Batch(), dict(indexes)
        for owner, start, length in step:
            row, tokens, stop = len(told.tokens), known[owner], start + length
            carried = stop > prompts[owner]
            ahead.carried += [(row, earlier[owner])] if carried else []
            for batch, hidden in ((ahead, carried), (told, False)):
                batch.tokens += [1] if hidden else tokens[start:stop]
                batch.segments.append(Segment(start, length, [tables[owner]]))
                batch.logits_requests += [LogitsRequest(row + i, 3, 0) for i in range(length // 4)]
                if stop == len(tokens):
                    # Only the first sequence repeats its last token, if that counts.
                    presence = 9 if owner else -9
                    seen = Penalties(1.2, presence, 0.5, tokens[: stop - hidden], prompts[owner])
                    draw = SamplingMetadata(penalties=seen, temperature=0.5, uniform=0.37)
                    indexes[owner] = len(batch.logits_requests)
                    batch.logits_requests.append(LogitsRequest(row + length - 1, draw, 0))
        handles.append(ours.submit(ahead))
        wanted.append(reference.submit(told)())
        for owner, start, length in step:
            if start + length == len(known[owner]):
                known[owner].append(wanted[-1][indexes[owner]].token)
    assert ours.overlaps
    assert known[0][-3] == known[0][-2] == known[0][-1]
    for handle, theirs in zip(handles, wanted, strict=True):
        assert [each.token for each in handle()] == [each.token for each in theirs]
        scores = [[each.logprob for each in step] for step in (handle(), theirs)]
        np.testing.assert_allclose(*scores, atol=1e-4 if name == "float32" else 5e-3)


_GROUPED = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 32}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True}
_FP8 = {
    "quant_method": "fp8",
    "weight_block_size": [32, 32],
    "modules_to_not_convert": ["layers.0.mlp"],
}
_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
_WIDE_HEADS = MODELS["gemma4 with heads of 512"][1] | {"head_dim": 256, "num_key_value_heads": 3}
_MIXTURE = _GROUPED | {"num_local_experts": 5, "num_experts_per_tok": 2}


def _dummy(quantization):
    return {"load_format": "dummy", "hf_overrides": {"quantization_config": quantization}}


@pytest.mark.parametrize(
    ("family", "settings", "flags", "ranks"),
    [
        case("llama", {}, {"quantization": "int4"}, 2, quick=True),
        case("llama", _GROUPED, _dummy(_GPTQ | {"group_size": 8}), 2, quick=False),
        case("llama", _GROUPED, _dummy(_GPTQ), 1, quick=False),
        case("llama", _GROUPED, _dummy(_GPTQ | {"bits": 8, "group_size": -1}), 2, quick=False),
        case("llama", _GROUPED, _dummy(_FP8), 2, quick=False),
        case("qwen2", {"tie_word_embeddings": True}, {"quantization": "int8"}, 6, quick=False),
        case("llama", _GROUPED, _dummy(_NVFP4), 2, quick=False),
        case("mixtral", _MIXTURE, {}, 2, quick=False),
        case("mixtral", _MIXTURE, _dummy(_GPTQ), 2, quick=False),
        case("mixtral", _MIXTURE, _dummy(_FP8 | {"modules_to_not_convert": []}), 2, quick=False),
        case("mixtral", _MIXTURE, _dummy(_NVFP4), 1, quick=False),
        case("gpt_oss", _MIXTURE, _dummy({"quant_method": "mxfp4"}), 2, quick=False),
        case("gemma4_text", _WIDE_HEADS, {"quantization": "fp8"}, 1, quick=False),
        case(*MODELS["gemma4_text"], {"quantization": "int4"}, 2, quick=False),
        case("gpt2", {}, {"quantization": "int4"}, 1, quick=False),
        case("gpt2", {}, {"quantization": "fp8"}, 3, quick=False),
    ],
)
def test_quantized_weights_stay_so_and_match_the_reference(
    random_model, family, settings, flags, ranks
):
    plan, backends = _load(random_model(family, **settings), tensor_parallel_size=ranks, **flags)
    _compare(plan, backends)
    shares = [each.addressable_shards[0].data for each in jax.tree.leaves(backends[0]._parameters)]
    held = sum(each.nbytes for each in shares)
    assert held == plan.weights_bytes


@pytest.mark.parametrize(
    ("format", "columns"),
    [
        (WeightFormat(Encoding.INT4, 32, Encoding.FLOAT16, zero_points=True, reordered=True), 1100),
        (WeightFormat(Encoding.INT8, 300, Encoding.BFLOAT16), 700),
        (WeightFormat(Encoding.E4M3, 1500, Encoding.FLOAT32), 1500),
        case(WeightFormat(Encoding.E2M1, 16, Encoding.E4M3), 1104, quick=True),
        case(WeightFormat(Encoding.E2M1, 32, Encoding.BFLOAT16), 1120, quick=False),
        case(WeightFormat(Encoding.INT8, 48, Encoding.FLOAT16, zero_points=True), 130, quick=False),
    ],
)
def test_matmuls_of_several_tiles_and_lookups_match_the_reference(format, columns):
    random, rows, most = np.random.default_rng(0), 600, 2 ** (format.codes.bits - 1)
    codes = random.integers(-most, most, (rows, columns)).astype(NUMPY_TYPES[format.codes])
    scales = random.normal(size=(rows, format.groups(columns))).astype(NUMPY_TYPES[format.scales])
    zeros = random.integers(-most, most, scales.shape, np.int8) if format.zero_points else None
    order = random.permutation(columns).astype(np.int32) if format.reordered else None
    factors = random.normal(size=(rows, 1)).astype(np.float32) if format.row_factors else None
    quantized = Quantized(codes, scales, zeros, order, factors)
    x, grid = random.normal(size=(130, columns)), Grid(format, rows, columns)
    stack = jax.tree.map(lambda x: np.stack([0 * x, x]), matrices.pack(quantized, grid))
    plan, ids = (
        plan_for("tpu-v6e", heads(1, 1, 64), dtype="float32", interpret=True),
        np.array([0, 599, 128, 77]),
    )
    product, found = jax.jit(lambda x, w: (matmul.multiply(plan, x, w), matrices.look_up(w, ids)))(
        x, matrices.Stacked(stack, 1)
    )
    plain = dequantize(quantized, format)
    np.testing.assert_array_equal(found, plain[ids])
    np.testing.assert_allclose(product, x @ plain.T, atol=1e-5 * np.abs(x @ plain.T).max())


@pytest.mark.exhaustive
def test_logits_that_are_not_finite_give_no_token_to_their_sequence_alone(random_model):
    def spoil(read):
        def spoilt(weight, start, stop):
            rows = np.array(read(weight, start, stop))
            if weight.role is Role.TOKENS:
                rows[BATCH.tokens[1]] = np.nan
            return rows

        return spoilt

    plan, backends = _load(random_model(), spoil, kv_cache_dtype="k=int8,v=int4")
    for each in backends:
        each.allocate(plan)
    batch = _for_groups(plan, BATCH)
    got, wanted = ([request.token for request in each.submit(batch)()] for each in backends)
    assert got[1] == NO_TOKEN
    assert got[2:] == wanted[2:]
    assert NO_TOKEN not in got[2:]
    after = Batch([0], [Segment(4, 1, [[1]])], [LogitsRequest(0, SamplingMetadata(), 3)])
    after = _for_groups(plan, after)
    carried, told = (
        backends[0].submit(each)() for each in (replace(after, tokens=[7], carried=[(0, 1)]), after)
    )
    assert carried == told  # no token counts as token 0
