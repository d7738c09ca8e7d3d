"""Blocks and recurrent slots go to the host, and from there into another cache."""

from dataclasses import replace

import numpy as np
import pytest
from gpu import rig

from octavo import SamplingParams
from octavo.backends.gpu import layout
from octavo.engine.engine import Engine
from octavo.spec.batch import Batch, LogitsRequest, Segment, StateSlots
from octavo.spec.request import Request

SMALL = {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 2}
HYBRID = {"full_attention_interval": 2, "head_dim": 24, "linear_num_key_heads": 1}
HYBRID |= {"linear_num_value_heads": 1, "linear_key_head_dim": 9, "linear_value_head_dim": 7}


@pytest.mark.parametrize(
    ("raw", "format"),
    [
        pytest.param(rig.config(**SMALL), "k=int8,v=float16", id="a region for each array"),
        pytest.param(rig.config("qwen3_5_text", **SMALL, **HYBRID), "int4", id="copies and states"),
    ],
)
def test_a_sequence_goes_on_elsewhere_with_the_same_bits(raw, format, monkeypatch):
    plan = rig.with_statistics(rig.plan_for(raw, kv_cache_dtype=format))
    monkeypatch.setattr(layout, "COPY_BYTES", 3 * plan.block_bytes)
    other = replace(plan, blocks=plan.blocks // 2)
    source, target, groups = rig.start(plan), rig.start(other), len(plan.groups)
    old, new = list(range(30, 30 + 2 * groups)), list(range(2 * groups, 0, -1))

    def batch(blocks, start, length, slot):
        segment = Segment(start, length, [blocks[at::groups] for at in range(groups)])
        states = [StateSlots(slot, slot)] * bool(plan.states)
        return Batch(list(range(length)), [segment], [LogitsRequest(0, 0)], states=states)

    source.submit(batch(old, 0, 18, 1))
    handle = source.read_cache(old, [1] * bool(plan.states))
    wanted = source.inspect(batch(old, 18, 1, 1)).logits  # which must not show in the copies
    copies = handle()
    sizes = [plan.block_bytes] * len(old) + ([plan.states.slot_bytes] if plan.states else [])
    assert list(map(len, copies)) == sizes

    slots = dict(zip([2], copies[len(old) :], strict=False))
    target.write_cache(dict(zip(new, copies, strict=False)), slots)
    assert target.read_cache(new, list(slots))() == copies
    assert not any(b"".join(target.read_cache([0, len(new) + 1], [1, 3] * len(slots))()))
    np.testing.assert_array_equal(target.inspect(batch(new, 18, 1, 2)).logits, wanted)
    assert target.read_cache([], [])() == []


def test_an_evicted_prompt_comes_back_from_the_hosts_memory():
    flags = {"kv_cache_dtype": "int4", "num_gpu_blocks_override": 2, "max_model_len": 32}
    raw = rig.config(**SMALL | {"num_hidden_layers": 1})
    plan = rig.plan_for(raw, kv_offloading_size=0.001, enable_prefix_caching=True, **flags)
    engine, answers = Engine(plan, rig.start(plan)), []
    for index, first in enumerate([0, 50, 0]):
        params = SamplingParams(temperature=0, max_tokens=2)
        engine.add(Request(str(index), list(range(first, first + 20)), params, 2, 0))
        answers.append([])
        while engine.busy:
            answers[-1] += engine.step()
    assert [events[0].restored_tokens for events in answers] == [0, 0, 16]
    assert [each.sampled for each in answers[2]] == [each.sampled for each in answers[0]]
