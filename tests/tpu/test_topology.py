"""What libtpu is told on each kind of host, with stand-ins for the PCI bus and for JAX."""

import os
import sys
import threading
from importlib import metadata
from types import SimpleNamespace

import pytest
from tpu.rig import plan_for

from octavo.backends.tpu import runtime, topology
from octavo.spec.errors import OctavoError

V6E, V7X, NETWORK = "0x006f", "0x0076", "0x0042"
# The third host of a v5p slice of 4x4x4 on Kubernetes, in a job of two such slices.
KUBERNETES = {
    "TPU_SKIP_MDS_QUERY": "true",
    "TPU_HOST_BOUNDS": "2,2,4",
    "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1",
    "TPU_TOPOLOGY": "4x4x4",
    "TPU_TOPOLOGY_WRAP": "true,true,true",
    "TPU_WORKER_ID": "2",
    "TPU_WORKER_HOSTNAMES": ",".join(f"peer-{i}" for i in range(16)),
    "TPU_PROCESS_ADDRESSES": ",".join(f"peer-{i}:8471" for i in range(16)),
    "TPU_PROCESS_PORT": "8471",
    "MEGASCALE_NUM_SLICES": "2",
    "MEGASCALE_COORDINATOR_ADDRESS": "peer-0",
}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Opens the devices of a host, and gives the environment in which JAX was asked for them."""

    def run(chips, variables, kind=V6E, open_devices=lambda: ["chip"]):
        functions = [(chip, n, kind) for chip in range(chips) for n in range(1 + (kind == V7X))]
        for slot, function, device in [*functions, (30, 0, NETWORK)]:
            folder = tmp_path / f"0000:00:{slot:02x}.{function}"
            folder.mkdir()
            (folder / "vendor").write_text("0x1ae0\n")
            (folder / "device").write_text(f"{device}\n")
        (tmp_path / "0000:00:1f.0").mkdir()  # whose files cannot be read
        plan, seen = plan_for("tpu-v6e"), {}

        def local_devices(backend):
            seen.update(os.environ)
            return open_devices()

        jax = SimpleNamespace(__version__="0.10.2", local_devices=local_devices)
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "jax", jax)
            patch.setattr(metadata, "version", lambda package: "0.0.42")
            patch.setattr(topology, "_PCI", tmp_path)
            patch.setattr(os, "environ", dict(variables))
            assert runtime.present_devices(plan) == ["chip"]
        return seen

    return run


@pytest.mark.parametrize(
    ("chips", "kind", "variables", "bounds"),
    [
        (4, V6E, {}, "2,2,1"),  # on Compute Engine, a slice's host looks like any other
        (1, V6E, {}, "1,1,1"),
        (8, V6E, {}, "2,4,1"),
        (4, V7X, {}, "2,2,1"),
        (4, V6E, KUBERNETES, "2,2,1"),
        (4, V6E, KUBERNETES | {"TPU_VISIBLE_CHIPS": "2,3"}, "1,2,1"),
        (8, V6E, {"TPU_CHIPS_PER_HOST_BOUNDS": "1,1,1"}, "1,1,1"),
        (4, V6E, {"TPU_VISIBLE_CHIPS": "0,2", "TPU_CHIPS_PER_PROCESS_BOUNDS": "2,1,1"}, "2,1,1"),
        (4, V6E, {"TPU_PROCESS_BOUNDS": "2,2,1", "CLOUD_TPU_TASK_ID": "3"}, "2,2,1"),
    ],
)
def test_a_host_is_a_slice_of_its_own_chips(start, chips, kind, variables, bounds):
    seen = start(chips, variables, kind)
    assert seen["TPU_PROCESS_BOUNDS"] == seen["TPU_HOST_BOUNDS"] == "1,1,1"
    assert seen["TPU_CHIPS_PER_PROCESS_BOUNDS"] == seen["TPU_CHIPS_PER_HOST_BOUNDS"] == bounds
    assert seen["TPU_WORKER_ID"] == seen["CLOUD_TPU_TASK_ID"] == "0"
    assert seen["TPU_PROCESS_ADDRESSES"] == f"localhost:{seen['TPU_PROCESS_PORT']}"
    assert seen.get("TPU_VISIBLE_CHIPS") == variables.get("TPU_VISIBLE_CHIPS")


@pytest.mark.parametrize(("whole", "own"), [("4x4x4", "2x2x1"), ("4x8", "2x2")])
def test_nothing_is_left_that_names_another_host(start, whole, own):
    seen = start(4, KUBERNETES | {"TPU_TOPOLOGY": whole})
    assert not [name for name, value in seen.items() if "peer" in value or "MEGASCALE" in name]
    assert (seen["TPU_TOPOLOGY"], seen["TPU_TOPOLOGY_WRAP"]) == (own, "false,false,false")
    assert (seen["TPU_PROCESS_PORT"], seen["TPU_SKIP_MDS_QUERY"]) == ("8471", "true")


def test_a_host_without_chips_is_left_alone(start):
    assert start(0, {"HOME": "/home"}) == {"HOME": "/home"}


def test_chips_that_form_no_slice_are_refused_at_once(start):
    with pytest.raises(OctavoError, match=r"3 TPU chips are visible.*TPU_VISIBLE_CHIPS"):
        start(4, {"TPU_VISIBLE_CHIPS": "0,1,2"}, open_devices=pytest.fail)


def test_a_runtime_that_waits_all_the_same_is_given_up(start, monkeypatch):
    monkeypatch.setattr(runtime, "_START_SECONDS", 0)
    others = threading.Event()
    with pytest.raises(OctavoError, match=r"other hosts\. Use a slice of one host"):
        start(4, {}, open_devices=others.wait)
    others.set()
