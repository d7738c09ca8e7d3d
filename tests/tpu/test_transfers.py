"""Blocks and slots on their way to the host, and into another cache."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from models.large import HYBRIDS
from models.matrix import MODELS
from support import greedy, load, random_tokens
from tpu.rig import heads, plan_for
from tpu.test_interpreted import _compilations

from octavo.backends.tpu import backend as tpu
from octavo.backends.tpu import transfers
from octavo.spec.rank import Rank

_HYBRID = heads(2, 2, 64) | {"num_hidden_layers": 4, "linear_num_key_heads": 2}
_HYBRID |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}


def _backend(plan):
    backend = tpu.create(plan, Rank.whole(plan))
    backend.allocate(plan)
    return backend


def _held(backend):
    """Each array as [layer, item, ...]."""
    plan, (history, matrices) = backend._programs.plan, backend.state.recurrent
    [(codes, scales)] = backend.state.cache.values()
    tiles = len(scales) // (plan.blocks + 1) * (plan.blocks + 1)
    blocks = [np.array(x).reshape(1, plan.blocks + 1, -1) for x in (codes, scales[:tiles])]
    return blocks, [np.array(x).reshape(3, plan.states.slots, -1) for x in (history, matrices)]


def test_they_go_anywhere_in_a_cache_of_another_size_and_touch_nothing_else(monkeypatch):
    """In several batches, with room for one at a time."""
    monkeypatch.setattr(transfers, "_MOST_ITEMS", 2)
    monkeypatch.setattr(transfers, "STAGING_BYTES", 1)
    flags = {"kv_cache_dtype": "int4", "max_model_len": 64, "tensor_parallel_size": 2}
    plan = plan_for("tpu-v6e", _HYBRID, HYBRIDS["qwen3.5-27b"], interpret=True, **flags)
    first, second = (
        _backend(replace(plan, blocks=blocks, states=plan.states._replace(slots=slots)))
        for blocks, slots in ((8, 4), (10, 5))
    )
    random = np.random.default_rng(0)
    for each in (first, second):
        each.state = jax.tree.map(
            lambda x: jax.device_put(random.integers(99, size=x.shape).astype(x.dtype), x.sharding),
            each.state,
        )
    held, wanted, moves = _held(first), _held(second), ({7: 1, 2: 10, 8: 3}, {3: 0, 0: 4, 1: 2})
    handle = first.read_cache(*map(list, moves))
    sizes = [len(each) for each in first.read_cache([1], [1])()]
    first.write_cache(*({x: bytes(n) for x in own} for own, n in zip(moves, sizes, strict=True)))
    copies = iter(handle())
    second.write_cache(*({to: next(copies) for to in own.values()} for own in moves))
    for sources, targets, own in zip(held, wanted, moves, strict=True):
        for source, target in zip(sources, targets, strict=True):
            target[:, list(own.values())] = source[:, list(own)]
    jax.tree.map(np.testing.assert_array_equal, _held(second), wanted)
    assert sizes[0] == 2 * plan.block_bytes
    assert sizes[1] <= 2 * plan.states.slot_bytes


@pytest.mark.exhaustive
def test_an_offloaded_prompt_gives_the_same_bits_and_compiles_nothing(random_model):
    model = random_model("qwen3_5_text", **MODELS["qwen3_5_text"][1])
    flags = {"kv_cache_dtype": "int4", "kv_offloading_size": 0.1, "max_model_len": 128}
    flags |= {"num_gpu_blocks_override": 4, "num_state_slots": 3, "max_num_batched_tokens": 16}
    llm = load(model, device="tpu-v6e", interpret=True, max_num_seqs=1, block_size=32, **flags)
    llm._offline.engine.backend.compile_all()
    prompts, params = [random_tokens(110, seed) for seed in range(3)], greedy(3, logprobs=0)
    with _compilations() as later:
        before, after = (llm.generate(prompts, params) for _ in range(2))
    assert not later
    assert [each.num_cached_tokens for each in before + after] == [0] * 3 + [96] * 3
    assert [each.outputs for each in before] == [each.outputs for each in after]
