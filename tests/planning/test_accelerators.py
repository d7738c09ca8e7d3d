"""Finding chips that are not plain to see. NVIDIA's Python package runs on a stand-in driver."""

import ctypes
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
from planning.test_host import GIB, install_nvidia_smi

from octavo import OctavoError
from octavo.planning import accelerators, host, nvml
from octavo.spec.options import EngineOptions

L4_ROW = "0, GPU-aa11, 23034, 22000, 8.9, NVIDIA L4, [N/A]"
LOST = "Unable to determine the device handle for GPU1: 0000:65:00.0: Unknown Error"
SLICE = "H100-MIG-3g.40gb 40 39 90 ok;"


def probe(device="auto", **flags):
    return host.probe(EngineOptions(model="any", device=device, **flags))


def names(kind):
    return [each.name for each in accelerators.FINDERS[kind](host.ROOT)]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    source = Path(__file__).with_name("nvidia_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, source], check=True)
    return path


@pytest.fixture
def packages(machine, monkeypatch):
    """Those for every chip are installed. Discard a name to remove one."""
    root = machine(dict.fromkeys(["torch/lib/libtorch_cuda.so", "torch/lib/libtorch_hip.so"], ""))
    installed, spec = {"torch", "triton", "jax", "libtpu"}, SimpleNamespace(origin=root / "torch/x")
    monkeypatch.setattr(
        "importlib.util.find_spec", lambda name: spec if name in installed else None
    )
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    return installed


@pytest.fixture
def driver(library, machine, packages, monkeypatch):
    """Sets what NVML and CUDA see. One that is given nothing fails to start."""
    machine({"dev/nvidiactl": ""})
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent))
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(library))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})

    def install(**rows):
        for name, value in rows.items():
            monkeypatch.setenv(f"MOCK_{name.upper()}", value)

    return install


def test_nvml_alone_finds_a_whole_gpu(driver):
    driver(nvml="L40S 45 44 89 ok; H100 80 70 90 ok;", cuda="unasked 1 1 90 ok;")
    device = probe()
    assert (device.name, device.isa, device.warnings) == ("L40S", "sm_89", ())
    assert (device.memory_bytes, device.free_bytes) == (45 * GIB, 44 * GIB)


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("2,1", "CB"),
        ("0,2,-1,1", "AC"),
        ("1,7,0", "B"),
        ("GPU-a2,GPU-a0-ff", "CA"),
        ("1,GPU-a", "B"),
    ],
)
def test_cuda_s_list_ends_at_the_first_word_that_names_no_gpu(
    driver, monkeypatch, visible, expected
):
    driver(nvml="".join(f"{name} 80 80 90 ok;" for name in "ABC"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert names("cuda") == list(expected)


@pytest.mark.parametrize("visible", ["", "-1", "NoDevFiles"])
def test_gpus_that_are_hidden_on_purpose_need_no_warning(driver, monkeypatch, visible):
    driver(nvml="H100 80 80 90 lost;")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (probe().name, probe().warnings) == ("cpu", ())


@pytest.mark.parametrize(
    ("listed", "visible", "words"),
    [
        ("H100 80 80 90 mig;", None, "GPU 0: it is in MIG mode"),
        ("H100 80 80 90 mig;", "MIG-5c89852c", "'MIG-5c89852c' names none"),
        ("H100 80 80 90 mig;", "MIG-GPU-a0-ff/1/0", "names none"),
        ("H100 80 80 90 forbidden;", None, "NVML says Insufficient Permissions"),
        ("H100 0 0 90 ok;", None, "NVML says Not Supported"),
        ("H100 80 80 90 lost;", None, "NVML says GPU is lost"),
        (["0, GPU-aa, 81559, 81000, 9.0, H100, Enabled"], None, "MIG mode"),
        (["0, GPU-aa, [N/A], [N/A], 9.0, H100, [N/A]"], None, "gives [N/A] for H100"),
        (
            ["0, GPU-aa, [Insufficient Permissions], [Insufficient Permissions], 9.0, H100"],
            None,
            "gives [Insufficient Permissions]",
        ),
        (["Failed to initialize NVML: Driver/library version mismatch"], None, "version mismatch"),
    ],
)
def test_where_the_listing_falls_short_cuda_is_asked_or_the_cause_is_given(
    driver, machine, monkeypatch, octavo, listed, visible, words
):
    if isinstance(listed, str):
        driver(nvml=listed)
    else:
        install_nvidia_smi(machine, *listed)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    device = probe()
    [warning] = device.warnings
    assert device.name == "cpu"
    assert warning.startswith("Running on the CPU, since no GPU can be used")
    assert words in warning
    assert "CUDA finds no GPU (no CUDA-capable device is detected)" in warning
    driver(cuda=SLICE)
    device = probe()
    assert (device.isa, device.memory_bytes, device.free_bytes) == ("sm_90", 40 * GIB, 39 * GIB)


def test_every_command_says_why_a_gpu_cannot_be_used(driver, octavo, model):
    driver(nvml="H100 80 80 90 mig;", cuda="H100 80 80 90 crash;")
    refusal = octavo.refusal(model("1b"), "--device", "cuda")
    for text in (refusal, octavo("devices"), octavo("collect-env")):
        assert "MIG mode; CUDA finds no GPU (its driver crashed)" in " ".join(text.split())
    assert probe("cpu").warnings == ()


@pytest.mark.parametrize(
    ("failure", "warned"),
    [("unsupported driver combination", True), ("no CUDA-capable device is detected", False)],
)
def test_a_broken_driver_is_named_where_nothing_lists_a_gpu(driver, monkeypatch, failure, warned):
    driver(nvml="")
    monkeypatch.setattr("octavo.planning.cuda_driver.ask", lambda: ([], failure))
    assert (probe().name, failure in str(probe().warnings)) == ("cpu", warned)


def test_a_gpu_that_shares_the_host_s_memory_may_have_the_cached_files(driver):
    driver(nvml="GB10 0 0 121 unified;", cuda="GB10 120 3 121 unified;")
    device = probe()
    assert (device.isa, device.memory_bytes, device.free_bytes) == ("sm_121", 120 * GIB, 64 * GIB)


def test_cuda_s_order_holds_beside_a_lost_gpu_and_ends_at_one_that_fails(driver):
    listed = "A 80 80 90 lost; B 80 80 90 ok; C 80 0 90 ok; D 80 80 90 ok;"
    driver(nvml=listed, cuda="B 80 79 90 ok; C 80 0 90 full; D 80 79 90 ok;")
    assert names("cuda") == ["B"]
    assert "CUDA cannot use GPU 1 (out of memory)" in probe().warnings[0]


def test_one_bad_gpu_does_not_hide_nvidia_smi_s_other_rows(machine, packages):
    install_nvidia_smi(machine, LOST, L4_ROW, status=255)
    device = probe()
    assert (device.name, device.free_bytes) == ("NVIDIA L4", 22000 * 2**20)
    assert LOST in device.warnings[-1]


@pytest.mark.parametrize("why", ["not installed", "Driver Not Loaded", "lists none", "no answer"])
def test_a_gpu_that_only_nvidia_smi_sees_is_used_with_a_warning(driver, machine, monkeypatch, why):
    install_nvidia_smi(machine, L4_ROW)
    listing, released = nvml.by_command(), threading.Event()
    if why == "not installed":
        monkeypatch.setitem(sys.modules, "pynvml", None)
    elif why == "lists none":
        driver(nvml="")
    elif why == "no answer":
        monkeypatch.setattr(nvml, "_list", lambda _: released.wait())
        monkeypatch.setattr(nvml, "_SECONDS", 0)
        monkeypatch.setattr(nvml, "by_command", lambda: listing)
    device = probe("cuda")
    released.set()
    [warning] = device.warnings
    assert device.name == "NVIDIA L4"
    assert warning.startswith("Only nvidia-smi sees a GPU")
    assert why in warning


def test_a_container_with_cuda_alone_has_its_gpu_and_one_without_is_quiet(driver):
    assert (probe().name, probe().warnings) == ("cpu", ())
    driver(cuda=SLICE)
    assert (probe().isa, probe().warnings) == ("sm_90", ())


def test_a_machine_without_the_driver_does_not_import_the_library(machine, monkeypatch):
    monkeypatch.delitem(sys.modules, "pynvml")
    assert probe().name == "cpu"
    assert "pynvml" not in sys.modules


@pytest.fixture
def rocm(machine, packages, monkeypatch):
    """Four GPUs, of which the last has no UUID. Call it to set the variables."""
    ids = {"A": 0x0ABC000000000001, "B": 0x0ABD000000000002, "C": 0xF980F88EF31631A2, "D": 0}
    for index, (name, unique) in enumerate(ids.items()):
        facts = f"gfx_target_version 90402\ndrm_render_minor {index}\nunique_id {unique}"
        card = f"sys/class/drm/renderD{index}/device"
        machine({f"sys/class/kfd/kfd/topology/nodes/{8 + index}/properties": facts})
        machine({f"{card}/mem_info_vram_total": 192 * GIB, f"{card}/product_name": name})

    def choose(variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", value)

    return choose


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "ABCD"),
        ({"CUDA": "3,1"}, "DB"),
        ({"CUDA": "3,1", "HIP": "2"}, "C"),
        ({"ROCR": "GPU-f980f88ef31631a2,3, gpu-0ABC"}, "CDA"),
        ({"ROCR": "2,GPU-0ab,1"}, "C"),  # the start of two
        ({"ROCR": "2,GPU-0000,1"}, "C"),
        ({"ROCR": "1,1,2"}, "B"),
        ({"HIP": "1,1,2,9,0"}, "BC"),
        ({"HIP": "GPU-0abd000000000002"}, "B"),
        ({"ROCR": "2,3", "HIP": "1"}, "D"),
        ({"ROCR": "2,3", "CUDA": "1,0"}, "DC"),
        ({"ROCR": ""}, ""),
        ({"HIP": "", "CUDA": "0"}, ""),
        ({"CUDA": "-1"}, ""),
    ],
)
def test_amd_s_gpus_are_chosen_as_rocm_does(rocm, variables, expected):
    rocm(variables)
    assert names("rocm") == list(expected)
    assert (probe().name, probe().warnings) == (expected[:1] or "cpu", ())


def test_variables_that_leave_no_amd_gpu_by_mistake_are_named(rocm):
    rocm({"ROCR": "1", "HIP": "1"})
    assert "HIP_VISIBLE_DEVICES='1' names none" in probe().warnings[0]
    with pytest.raises(OctavoError, match="Count from 0 among those of ROCR_VISIBLE_DEVICES"):
        probe("rocm")


def test_auto_takes_a_tpu_or_says_what_it_lacks(machine, packages, monkeypatch):
    def reason(**flags):
        device = probe(**flags)
        assert device.name == "cpu"
        return "".join(device.warnings)

    slot = "sys/bus/pci/devices/0000:00:04.0"
    machine({f"{slot}/vendor": "0x1ae0", f"{slot}/device": "0x0042"})  # Google's network card
    assert reason() == ""
    machine({f"{slot}/device": "0x006f"})
    assert (probe().name, probe().warnings) == ("tpu-v6e", ())
    assert "leave out -pp" in reason(pipeline_parallel_size=2)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert "unset JAX_PLATFORMS" in reason()
    packages.discard("libtpu")
    assert 'TPU (tpu-v6e). To use it, run pip install "octavo[tpu]"' in reason()
    machine({f"{slot}/device": "0x0027"})
    assert "older than v4" in reason()
