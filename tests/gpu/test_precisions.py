"""Centred keys, and a 4-bit cache beside its 8-bit copy, against the reference back end.

No 4-bit code is read before position 80.
"""

import random
from dataclasses import replace

import numpy as np
import pytest
from gpu import rig
from gpu.layer import Layer
from gpu.test_fast_paths import Played

from octavo.backends.gpu import graphs, layout
from octavo.backends.gpu.centres import Centres
from octavo.backends.gpu.packing import Packer
from octavo.backends.gpu.present import Present
from octavo.spec.batch import Batch, Segment
from octavo.spec.ops import Rope

exhaustive = pytest.mark.exhaustive
SLOW = (0.9, 0.1, 0.02, 0.003)


def layer(format="int4", size=32, pairs=SLOW, interleaved=False, **settings):
    rope = Rope(size, pairs, 1.3, interleaved) if pairs else None
    usual = {"group": 1, "kv_heads": 1, "spread": 1.0, "dtype": "bfloat16"}
    return Layer(format, size=size, rope=rope, **usual | settings)


def test_each_key_is_read_once_at_its_precision():
    """In float32 one key at the other precision would show. Some chunks end within a group."""
    own = layer(dtype="float32", processors=132)
    own.check([(79, 3), (2, 1), (59, 0), (1, 1)])


@pytest.mark.parametrize("chip", ["h100", pytest.param("mi300x", marks=exhaustive)])
def test_large_tiles_and_split_decodes(chip):
    own, steps = layer(chip=chip, processors=132, interleaved=True), [(200, 3), (100, 1), (1, 1)]
    *_, decodes = rig.conversation(own.plan, *steps)
    [work] = own.packer.pack(decodes).work.values()
    assert work.decodes[:, 2].tolist() == [4, 1]
    own.check(steps)


@pytest.mark.parametrize(
    "settings",
    [
        {"format": "int8", "kv_heads": 2, "group": 2, "softcap": 3.0, "dtype": "bfloat16"},
        {"size": 25, "pairs": None, "sinks": True, "window": 90, "drafts": 2},
        *(
            pytest.param(each, marks=exhaustive)
            for each in [
                {"format": "k=int4,v=fp8", "block_size": 48, "softcap": 3.0},
                {"format": "k=int8,v=int4", "size": 22, "block_size": 32, "pairs": None},
                {"format": "k=float16,v=int4", "window": 20, "drafts": 2},
                {"size": 80, "group": 20, "dtype": "float16", "window": 100},
            ]
        ),
    ],
    ids=str,
)
def test_with_each_feature_of_attention(settings):
    layer(**{"dtype": "float32"} | settings).check([(94, 1), (3, 2), (15, 0), (1, 1)])


@exhaustive
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_a_context_with_more_centres_than_one_matmul_scores(format, monkeypatch):
    monkeypatch.setattr(layout.Tile, "centres", 16)
    monkeypatch.setattr("octavo.backends.gpu.packing._MOST_PARTS", 1)
    layer(format).check([(1150,), (1,)])


def test_a_large_centre_costs_no_precision():
    """The keys are their centres, of 300 times the usual size, and a little more."""
    own = layer("int8", spread=300.0, pairs=(1e-4, 3e-5))
    mean = np.frombuffer(own.plan.statistics(0).mean, np.float32)
    [batch] = rig.conversation(own.plan, (140,))
    qkv = np.random.default_rng(0).normal(size=(140, 3, 32)).astype(np.float32)
    qkv[:, 1] += mean
    got, wanted = own.step(batch, qkv.reshape(140, -1))
    np.testing.assert_allclose(got, wanted, atol=0.04)


LATENT = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 2}
LATENT |= {"kv_lora_rank": 44, "q_lora_rank": 37, "qk_nope_head_dim": 21, "qk_rope_head_dim": 20}
SHARED = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}
SHARED |= {"vocab_size_per_layer_input": 211, "hidden_size_per_layer_input": 8}
SHARED |= {"global_head_dim": 40}


def _small(family, **settings):
    return rig.config(family, **{"num_attention_heads": 2, "num_key_value_heads": 1} | settings)


def _check_logits(ours, plan, steps):
    """A code that rounds the other way moves a few logits, so the usual row is what counts."""
    reference = rig.start(plan, "reference")
    for batch in rig.conversation(plan, *steps):
        batch.logits_requests = batch.logits_requests[-12:]
        got, wanted = ([x.logprob for x in each.submit(batch)()] for each in (ours, reference))
        assert np.median(np.abs(np.subtract(got, wanted))) < 2e-4
        np.testing.assert_allclose(got, wanted, atol=2e-3)


@exhaustive
@pytest.mark.parametrize(
    "raw",
    [_small("deepseek_v3", **LATENT), _small("gemma4_text", **SHARED)],
    ids=["latent", "shared"],
)
def test_other_kinds_of_cache(raw):
    plan = rig.with_statistics(rig.plan_for(raw, kv_cache_dtype="int4"))
    _check_logits(rig.start(plan), plan, [(110,), (1,)])


@exhaustive
def test_graphs_replay_with_drafts(monkeypatch):
    flags = {"kv_cache_dtype": "int4", "max_num_seqs": 1, "max_num_batched_tokens": 160}
    plan = rig.with_statistics(rig.plan_for(_small("qwen3"), **flags))
    plan = replace(plan, interpret=False, draft_tokens=2)
    monkeypatch.setattr(graphs, "buckets", lambda _: [graphs.Bucket(3, 0)])
    backend = rig.start(plan, runtime=Present(plan, 0) if rig.PRESENT else Played(plan))
    assert (bool(backend.graphs), backend.overlaps) == (True, True)
    _check_logits(backend, plan, [(142,), (3,), (1,)])


def test_a_bucket_has_room_for_the_parts_of_copies():
    plan = rig.plan_for(rig.config(), kv_cache_dtype="int4", max_num_seqs=64)
    packer, rng = Packer(plan, plan.config.specs, 13), random.Random(0)
    tables, shapes = [list(range(300))] * len(plan.groups), set()
    for longest in (2, 300, 4000):
        segments = [Segment(rng.randrange(longest), 1, tables) for _ in range(64)]
        [work] = packer.pack(Batch([0] * 64, segments), graphs.Bucket(64, 0)).work.values()
        shapes.add(work.parts.shape)
    assert len(shapes) == 1


def test_a_rank_takes_the_statistics_of_its_own_heads():
    plan = rig.plan_for(rig.config(head_dim=32), kv_cache_dtype="int8", tensor_parallel_size=2)
    plan, spec = rig.with_statistics(plan), plan.config.specs[0].shard(2)
    whole = np.frombuffer(b"".join(plan.key_statistics[0]), np.float32).reshape(2, 2, 32)
    second = Centres(rig.runtime_for(plan), plan, 1).of(0, spec).statistics
    np.testing.assert_array_equal(rig.numbers(second), whole[:, 1:])
