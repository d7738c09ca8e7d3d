"""What is planned for a cluster's nodes, and which GPUs their ranks see, with no Ray."""

import json
from dataclasses import replace

import pytest
from ranks.test_shards import LLAMA

from octavo import OctavoError
from octavo.distributed import gpu_variables
from octavo.distributed.messages import Placement
from octavo.distributed.survey import Site
from octavo.planning import cluster
from octavo.planning.prepare import prepare
from octavo.spec.devices import CHIPS, GIB, Device
from octavo.spec.options import EngineOptions

H100, MI300X = CHIPS["h100"].device, CHIPS["mi300x"].device


def cpu(memory, free, *warnings):
    return Device("cpu", "cpu", memory * GIB, free_bytes=free * GIB, warnings=warnings)


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """Plans two stages on a cluster, whose surveys give these devices by node, in turn."""
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")

    def plan(*surveys, **flags):
        answers = [[Site(node, node, device) for node, device in each] for each in surveys]
        monkeypatch.setattr(cluster, "survey", lambda *_: answers.pop(0))
        flags = {"pipeline_parallel_size": 2, "distributed_executor_backend": "ray"} | flags
        _, made = prepare(EngineOptions(str(tmp_path), load_format="dummy", **flags))
        assert not answers
        return made

    return plan


def test_a_driver_without_a_gpu_plans_for_the_fullest_worker(planned):
    roomy, full = replace(H100, free_bytes=70 * GIB), CHIPS["h200"].device
    plan = planned([("a", roomy), ("b", replace(full, free_bytes=9 * GIB, warnings=("hot",)))])
    assert (plan.device.isa, plan.device.memory_bytes) == ("sm_90", H100.memory_bytes)
    assert 8 * GIB < plan.peak_bytes <= 9 * GIB
    assert "b: hot" in plan.warnings


@pytest.mark.parametrize(("nodes", "memory", "free"), [("ab", 32, 12), ("bb", 16, 6)])
def test_cpu_stages_are_planned_for_the_least_share_of_a_node(planned, nodes, memory, free):
    devices = {"a": cpu(64, 60), "b": cpu(16, 6)}
    device = planned([(each, devices[each]) for each in nodes]).device
    assert (device.memory_bytes, device.free_bytes) == (memory * GIB, free * GIB)


def test_workers_that_cannot_drive_their_gpus_say_so_and_cpus_are_surveyed(planned):
    plan = planned([("a", cpu(64, 64, "no Triton"))] * 2, [("a", cpu(64, 64)), ("b", cpu(8, 8))])
    assert (plan.device.memory_bytes, plan.warnings) == (16 * GIB, ("a: no Triton",))


def test_unlike_workers_are_refused(planned):
    with pytest.raises(OctavoError, match="a has h100, and b has a100"):
        planned([("a", H100), ("b", CHIPS["a100"].device)])
    with pytest.raises(OctavoError, match=r"(?s)b has cpu.*b: no Triton"):
        planned([("a", H100), ("b", cpu(8, 8, "no Triton"))])


def test_no_cluster_is_asked_for_ranks_that_stay_here(planned, monkeypatch):
    assert planned(device="h100", interpret=True).device.name == "h100"
    assert planned(device="cpu", distributed_executor_backend="mp").device.is_host
    monkeypatch.setenv("RAY_ADDRESS", "local")
    assert planned(device="cpu").device.is_host


def variables(**values):
    return {f"{name}_VISIBLE_DEVICES": value for name, value in values.items()}


@pytest.mark.parametrize(
    ("device", "before", "after"),
    [
        (H100, variables(CUDA="3", HIP="0"), variables(CUDA="5,3")),
        (MI300X, variables(HIP="3"), variables(HIP="5,3", CUDA="5,3")),
        (MI300X, variables(CUDA="3"), variables(HIP="5,3", CUDA="5,3")),
        (MI300X, variables(HIP="3", CUDA="3,5,7"), variables(HIP="5,3", CUDA="5,3")),
    ],
)
def test_a_rank_s_variables_agree_whichever_ray_has_set(monkeypatch, device, before, after):
    monkeypatch.setattr("os.environ", before)
    assert gpu_variables.for_rank(device, Placement(gpu=1, visible_gpus=("5", "3"))) == after
    assert gpu_variables.for_rank(device, Placement(gpu=1)) == {}


@pytest.mark.parametrize(("ray_s", "node_s"), [("HIP", "CUDA"), ("CUDA", "HIP")])
def test_a_rank_does_not_take_a_gpu_that_its_node_hides(monkeypatch, ray_s, node_s):
    monkeypatch.setattr("os.environ", variables(**{ray_s: "0", node_s: "4,5"}))
    with pytest.raises(OctavoError, match=f"GPU 0, which {node_s}_VISIBLE_DEVICES='4,5' hides"):
        gpu_variables.for_rank(MI300X, Placement(visible_gpus=("0", "1")))


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        (variables(CUDA="4,5"), ["4", "5"]),
        (variables(CUDA="0", HIP="4,5"), ["4", "5"]),
        (variables(ROCR="GPU-f980,6"), ["0", "1"]),
        (variables(ROCR="4,5,6", CUDA="2"), ["2"]),
        ({}, None),
    ],
)
@pytest.mark.exhaustive
def test_a_local_ray_counts_the_amd_gpus_that_planning_did(monkeypatch, before, expected):
    from ray._private import accelerators

    monkeypatch.setattr("os.environ", dict(before))
    assert gpu_variables.for_ray(H100) == {}
    monkeypatch.setattr("os.environ", before | gpu_variables.for_ray(MI300X))
    for manager in (
        accelerators.AMDGPUAcceleratorManager,
        accelerators.NvidiaGPUAcceleratorManager,
    ):
        assert manager.get_current_process_visible_accelerator_ids() == expected
