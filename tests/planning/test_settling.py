"""The block count, once a GPU has measured its worst step."""

import re

import pytest

from octavo import OctavoError, models
from octavo.planning.planner import make_plan, settle
from octavo.spec.devices import CHIPS, GIB, MIB
from octavo.spec.options import EngineOptions

L4 = CHIPS["l4"].device


@pytest.fixture
def settled(shapes):
    def plan(measured, **flags):
        options = EngineOptions(model="8b", **flags)
        return settle(
            options, make_plan(options, models.read_config(shapes["8b"], "8b"), L4), measured
        )

    return plan


@pytest.mark.parametrize("measured", [GIB // 2, 4 * GIB])
def test_the_cache_takes_what_the_measured_step_leaves_of_the_share(settled, measured):
    plan = settled(measured, max_model_len=4096)
    left = 0.92 * L4.memory_bytes - measured - plan.weights_bytes
    assert left - 64 * MIB - plan.block_bytes < plan.cache_bytes <= left  # 2 MiB pages, 32 layers
    assert plan.peak_bytes <= 0.92 * L4.memory_bytes


def test_a_size_that_was_asked_for_stays(settled):
    assert settled(GIB, num_gpu_blocks_override=300).blocks == 300


def test_the_length_is_kept_beyond_the_share_but_not_beyond_the_device(settled, caplog):
    planned = settled(None)
    estimate = planned.working_bytes + planned.runtime_bytes
    assert settled(estimate + GIB).cache_tokens == planned.max_model_len
    assert "more than --gpu-memory-utilization 0.92" in caplog.text


@pytest.mark.parametrize("flags", [{}, {"num_gpu_blocks_override": 2000, "max_model_len": 4096}])
def test_what_does_not_fit_is_refused_with_a_fix_that_does(settled, flags):
    with pytest.raises(OctavoError, match=r"a step took 6\.00 GiB") as refusal:
        settled(6 * GIB, **flags)
    flag, value = re.search(r"Pass --(\S+) (\d+)\.", str(refusal.value)).groups()
    assert settled(6 * GIB, **flags | {flag.replace("-", "_"): value}).peak_bytes <= L4.memory_bytes
