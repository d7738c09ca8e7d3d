"""Whole steps against the reference back end."""

from dataclasses import replace

import numpy as np
import pytest
from gpu import rig

from octavo.backends.gpu import weights
from octavo.backends.reference.weights import dequantize
from octavo.spec.batch import NO_TOKEN, Batch
from octavo.spec.formats import Encoding
from octavo.spec.weights import Part, Weight, WeightFormat

INT4, INT8, E4M3 = Encoding.INT4, Encoding.INT8, Encoding.E4M3
F32, BF16, F16 = Encoding.FLOAT32, Encoding.BFLOAT16, Encoding.FLOAT16
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
FAMILIES = {
    "llama": rig.config(attention_bias=True, mlp_bias=True, hidden_act="gelu"),
    "qwen3": rig.config("qwen3", rope_scaling=YARN, tie_word_embeddings=True),
    "mistral": rig.config("mistral", sliding_window=4, hidden_act="relu"),
    "gpt2": rig.config("gpt2"),
}


def compare(plan, tolerance):
    ours, reference = rig.start(plan), rig.start(plan, "reference")
    for batch in rig.conversation(plan, (7, 1), (1, 3)):
        got, wanted = ours.inspect(batch, heads=True), reference.inspect(batch, heads=True)
        np.testing.assert_allclose(got.logits, wanted.logits, atol=tolerance, equal_nan=False)
        np.testing.assert_allclose(got.heads, wanted.heads, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_in_float32(family):
    compare(rig.plan_for(FAMILIES[family]), 1e-4)


@pytest.mark.parametrize(
    ("dtype", "format", "tolerance"), [("bfloat16", "float16", 0.08), ("float16", "float32", 0.01)]
)
def test_a_cache_of_another_dtype_on_an_odd_gpt2(dtype, format, tolerance):
    compare(rig.plan_for(FAMILIES["gpt2"], dtype=dtype, kv_cache_dtype=format), tolerance)


def test_a_model_with_all_its_matrices_quantized():
    plan = rig.plan_for(FAMILIES["qwen3"], quantization="int4")
    compare(plan, 1e-4)
    held = rig.start(plan).model.weights.values()
    assert sum(each.nbytes for each in held) == plan.weights_bytes


@pytest.mark.parametrize(
    ("format", "dtype", "chip", "columns", "tokens"),
    [
        (WeightFormat(INT4, 128, F16, zero_points=True), "float16", "h100", 1024, 3),
        (WeightFormat(INT4, 32, BF16), "bfloat16", "h100", 201, 130),
        (WeightFormat(INT4, 24, F16, True, reordered=True), "float32", "w7900", 100, 17),
        (WeightFormat(INT8, 128, F16), "float16", "w7900", 256, 20),
        (WeightFormat(INT8, 7, BF16, zero_points=True), "bfloat16", "a100", 75, 1),
        (WeightFormat(INT8, 90, F16, reordered=True), "bfloat16", "t4", 90, 2),
        (WeightFormat(E4M3, 150, F32), "bfloat16", "h100", 150, 5),
        (WeightFormat(E4M3, 32, F32), "float16", "mi300x", 96, 5),
    ],
    ids=str,
)
def test_packed_matrices_multiply_and_look_up(format, dtype, chip, columns, tokens, monkeypatch):
    monkeypatch.setattr(weights, "_READ_AT_ONCE", 30 * columns)
    plan = rig.plan_for(rig.config(), chip, dtype=dtype)
    runtime, weight = rig.runtime_for(plan), Weight("w", (Part("w", 70),), columns, format=format)
    plain = dequantize(rig.read_random(weight, 0, 70), format)
    x = np.random.default_rng(0).normal(size=(tokens, columns)).astype(np.float32)
    with runtime.active():
        matrix = weights.load(runtime, plan, weight, rig.read_random)
        x, ids = runtime.upload([x, np.array([75, 4, 5, 74, 30], np.int32)])
        x = x.to(weights.TORCH_TYPES[plan.dtype])
        product, found = matrix.times(x), matrix.look_up(ids, ids, first=5)
    # Each weight is rounded once, and the errors add up like a random walk.
    rounding = {"float32": 2**-21, "float16": 2**-11, "bfloat16": 2**-8}[dtype]
    bound = 4 * rounding * np.sqrt(rig.numbers(x) ** 2 @ plain.T**2)
    assert (np.abs(rig.numbers(product) - rig.numbers(x) @ plain.T) <= bound).all()
    wanted = plain[[0, 0, 0, 69, 25]] * np.array([0, 0, 1, 1, 1])[:, None]
    assert (rig.numbers(found) == wanted).all()


def test_the_cache_can_be_made_again_in_other_formats():
    raw = rig.config(num_hidden_layers=2)
    backend = rig.start(rig.plan_for(raw))
    mixed = {"kv_cache_dtype": "k=fp8_e5m2,v=int8", "kv_cache_dtype_skip_layers": [0]}
    plan = rig.plan_for(raw, num_gpu_blocks_override=70, **mixed)
    backend.allocate(plan)
    assert backend.cache_report() == (plan.kv_format, 71, plan.cache_bytes)
    [batch] = rig.conversation(plan, (5,))
    wanted = rig.start(plan, "reference").inspect(batch).logits
    np.testing.assert_allclose(backend.inspect(batch).logits, wanted, atol=1e-4)


def test_a_long_prompt_is_scored_a_few_rows_at_a_time():
    plan = rig.plan_for(rig.config(num_attention_heads=2))
    [batch] = rig.conversation(plan, (70,))
    batch.logits_requests = [
        request._replace(target=request.row) for request in batch.logits_requests
    ]
    got, wanted = (rig.start(plan, kind).submit(batch)() for kind in ("gpu", "reference"))
    np.testing.assert_allclose([p[:2] for p in got], [p[:2] for p in wanted], atol=1e-4)


def test_tokens_are_carried_from_a_step_that_was_not_read():
    plan = rig.plan_for(rig.config())
    backend, reference = rig.start(plan), rig.start(plan, "reference")
    assert backend.overlaps
    first, second = rig.conversation(plan, (1, 1, 1), (1, 1, 1))
    first.logits_requests[1] = first.logits_requests[1]._replace(
        target=first.logits_requests[1].target._replace(allowed=bytes(27))
    )
    handles = backend.submit(first), backend.submit(replace(second, carried=[(0, 2), (1, 1)]))
    drawn = [each.token for each in reference.submit(first)()]
    assert drawn[1] == NO_TOKEN
    wanted = reference.submit(
        Batch([drawn[2], 0, second.tokens[2]], second.segments, second.logits_requests)
    )
    np.testing.assert_allclose([p[:2] for p in handles[1]()], [p[:2] for p in wanted()], atol=1e-4)
    assert [each.token for each in handles[0]()] == drawn
