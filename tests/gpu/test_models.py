"""Whole steps against the reference back end."""

from dataclasses import replace

import numpy as np
import pytest
from gpu import rig
from gpu.oracles import check_experts, check_matrix, check_model

from octavo.backends.gpu import weights
from octavo.spec.batch import NO_TOKEN, Batch
from octavo.spec.formats import Encoding
from octavo.spec.weights import WeightFormat

INT4, INT8, E4M3 = Encoding.INT4, Encoding.INT8, Encoding.E4M3
F32, BF16, F16 = Encoding.FLOAT32, Encoding.BFLOAT16, Encoding.FLOAT16
MXFP4, NVFP4 = WeightFormat(Encoding.E2M1, 32, BF16), WeightFormat(Encoding.E2M1, 16, E4M3)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
FAMILIES = {
    "llama": rig.config(attention_bias=True, mlp_bias=True, hidden_act="gelu"),
    "qwen3": rig.config("qwen3", rope_scaling=YARN, tie_word_embeddings=True),
    "mistral": rig.config("mistral", sliding_window=4, hidden_act="relu"),
    "gpt2": rig.config("gpt2"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_in_float32(family):
    check_model(rig.plan_for(FAMILIES[family]), 1e-4)


@pytest.mark.parametrize(
    ("dtype", "format", "tolerance"), [("bfloat16", "float16", 0.08), ("float16", "float32", 0.01)]
)
def test_a_cache_of_another_dtype_on_an_odd_gpt2(dtype, format, tolerance):
    check_model(rig.plan_for(FAMILIES["gpt2"], dtype=dtype, kv_cache_dtype=format), tolerance)


def test_a_model_with_all_its_matrices_quantized():
    plan = rig.plan_for(FAMILIES["qwen3"], quantization="int4")
    check_model(plan, 1e-4)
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
        (WeightFormat(INT4, 64, F16, zero_points=True), "bfloat16", "h100", 200, 257),
        (WeightFormat(E4M3, 128, F32), "float16", "h100", 128, 300),
        (MXFP4, "bfloat16", "h100", 160, 3),
        (NVFP4, "float16", "mi300x", 256, 3),
        (NVFP4, "bfloat16", "h100", 80, 257),
    ],
    ids=str,
)
def test_packed_matrices_multiply_and_look_up(format, dtype, chip, columns, tokens, monkeypatch):
    monkeypatch.setattr(weights, "_READ_AT_ONCE", 30 * columns)
    check_matrix(format, dtype, chip, columns, tokens)


@pytest.mark.parametrize(
    ("codes", "group", "chip", "columns", "tokens", "rounds"),
    [
        (E4M3, 600, "h100", 600, 3, True),
        (E4M3, 128, "l4", 256, 260, True),
        (INT8, 200, "a100", 200, 20, True),
        (INT8, 128, "mi300x", 300, 2, True),
        (E4M3, 64, "h100", 128, 2, False),
        (E4M3, 100, "a100", 100, 2, False),
    ],
)
def test_activations_take_8_bits_where_the_chip_multiplies_them(
    codes, group, chip, columns, tokens, rounds
):
    format = WeightFormat(codes, group, F32, activations=True)
    check_matrix(format, "bfloat16", chip, columns, tokens, rounds)


@pytest.mark.parametrize(
    ("format", "dtype", "tokens"),
    [
        (None, "float32", 50),
        (None, "bfloat16", 250),
        (WeightFormat(INT4, 24, F16, True, reordered=True), "float16", 3),
        (WeightFormat(E4M3, 128, F32, activations=True), "bfloat16", 40),
        (NVFP4, "bfloat16", 1),
    ],
    ids=str,
)
def test_the_grouped_matmul_reads_only_the_chosen_experts(format, dtype, tokens):
    check_experts(format, dtype, tokens, rounds=bool(format and format.activations))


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
