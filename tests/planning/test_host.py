"""Probing, on a stand-in for /proc, /sys and nvidia-smi."""

from types import SimpleNamespace

import pytest

from octavo.planning.prepare import prepare
from octavo.spec.options import EngineOptions

GIB = 2**30
V1_UNLIMITED = 9223372036854771712
V2 = {"proc/self/cgroup": "0::/pods/ours"}
V1 = {"proc/self/cgroup": "5:memory:/docker/ours\n3:cpu,cpuacct:/docker/ours\n0::/"}


def cgroup(version, **files):
    """`a__b_c` stands for the file a/b.c under /sys/fs/cgroup."""

    def path(name):
        folders, _, file = name.rpartition("__")
        return f"sys/fs/cgroup/{folders.replace('__', '/')}/{file.replace('_', '.', 1)}"

    return version | {path(name): content for name, content in files.items()}


@pytest.mark.parametrize(
    "files",
    [
        cgroup(V2, pods__ours__memory_max=2 * GIB),
        cgroup(V2, pods__ours__memory_max="max", pods__memory_max=2 * GIB),
        cgroup(V2, pods__ours__memory_max=8 * GIB, pods__ours__memory_high=2 * GIB),
        cgroup({"proc/self/cgroup": "0::/"}, memory_max=2 * GIB),
        cgroup(V1, memory__docker__ours__memory_limit_in_bytes=2 * GIB),
        cgroup(V1, memory__memory_limit_in_bytes=2 * GIB),
    ],
    ids=["v2", "v2 parent", "v2 high", "v2 container", "v1", "v1 container"],
)
def test_the_plan_fits_a_cgroups_limit_and_names_it(octavo, model, machine, files):
    machine(files)
    plan = octavo.plan(model("135m"))
    assert plan["memory_bytes"] == 2 * GIB
    assert GIB < plan["peak_bytes"] < 2 * GIB
    assert "2.00 GiB by the cgroup limit" in octavo("plan", model("135m"))
    assert "the cgroup limit of 2.00 GiB" in octavo.refusal(model("1b"))


@pytest.mark.parametrize(
    "files",
    [
        cgroup(V2, pods__ours__memory_max="max", pods__ours__cpu_max="max 100000"),
        cgroup(V1, memory__memory_limit_in_bytes=V1_UNLIMITED, cpu__cpu_cfs_quota_us=-1),
        cgroup(V2, pods__other__memory_max=GIB, pods__other__cpu_max="100000 100000"),
        cgroup({"proc/self/cgroup": "garbled"}, memory_max="", cpu_max="0 0"),
    ],
)
def test_without_a_limit_the_machine_is_the_limit(octavo, model, machine, files):
    machine(files)
    plan = octavo.plan(model("135m"))
    assert (plan["memory_bytes"], plan["memory_limit"], plan["threads"]) == (64 * GIB, None, 16)


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        (cgroup(V2, pods__ours__cpu_max="400000 100000"), 4),
        (cgroup(V2, pods__ours__cpu_max="400000 100000", pods__cpu_max="125000 50000"), 2),
        (cgroup(V2, pods__ours__cpu_max="10000 100000"), 1),
        (cgroup(V2, pods__ours__cpu_max="6400000 100000"), 16),
        (cgroup(V1, cpu__cpu_cfs_quota_us=300000, cpu__cpu_cfs_period_us=100000), 3),
    ],
)
def test_threads_follow_the_cpu_quota(octavo, model, machine, files, threads):
    machine(files)
    assert octavo.plan(model("gpt2"))["threads"] == threads
    assert octavo.plan(model("gpt2"), "--cpu-threads", 5)["threads"] == 5


def topology(nodes=1, siblings=lambda cpu: f"{cpu % 8},{cpu % 8 + 8}"):
    """Eight cores of two threads each."""
    files = {}
    for cpu in range(16):
        folder = f"sys/devices/system/cpu/cpu{cpu}"
        files[f"{folder}/topology/thread_siblings_list"] = siblings(cpu)
        files[f"{folder}/node{cpu % 8 * nodes // 8}/cpulist"] = ""
    return files


@pytest.mark.parametrize(
    ("files", "allowed", "threads"),
    [
        (topology(), range(16), 8),
        (topology(nodes=2), range(16), 8),
        (topology(siblings=lambda cpu: f"{cpu & ~1}-{cpu | 1}"), range(6), 3),
        (topology(siblings=lambda cpu: f"{cpu & ~1}-{cpu | 1}" if cpu < 8 else cpu), range(16), 12),
        (topology(), [0, 8, 9, 10], 3),
        (topology() | cgroup(V2, pods__ours__cpu_max="1200000 100000"), range(16), 8),
        (topology() | cgroup(V2, pods__ours__cpu_max="600000 100000"), range(16), 6),
        (topology(siblings=lambda cpu: "garbled"), range(16), 16),
    ],
    ids=["all", "nodes", "ranges", "hybrid", "affinity", "wide quota", "quota", "garbled"],
)
def test_a_thread_for_each_physical_core(
    octavo, model, machine, monkeypatch, files, allowed, threads
):
    machine(files)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: allowed)
    assert octavo.plan(model("gpt2"))["threads"] == threads
    assert octavo.plan(model("gpt2"), "--cpu-threads", 16)["threads"] == 16


@pytest.mark.parametrize(
    ("shape", "nodes", "flags", "advice"),
    [
        ("1b", 2, {}, "2 NUMA nodes. Pass -tp 2 "),
        ("1b", 4, {}, "4 NUMA nodes. Pass -tp 4 "),
        ("gpt2", 8, {}, "8 NUMA nodes. Pass -tp 4 "),  # of 12 heads
        ("135m", 2, {}, "numactl --interleave=all"),  # of 9
        ("1b", 1, {"cpu_threads": 16}, None),
        ("1b", 2, {"cpu_threads": 4}, None),
        ("1b", 2, {"tensor_parallel_size": 2}, None),
        ("1b", 2, {"device": "reference"}, None),
    ],
)
def test_threads_on_several_numa_nodes_bring_advice(
    model, machine, caplog, shape, nodes, flags, advice
):
    machine(topology(nodes))
    prepare(EngineOptions(model=model(shape), **flags))
    assert advice in caplog.text if advice else "NUMA" not in caplog.text


@pytest.mark.parametrize(
    "files",
    [
        {"proc/meminfo": f"MemTotal: {2**26} kB\nMemFree: 9 kB\nMemAvailable: {2**21} kB"},
        cgroup(
            V2,
            memory_max=16 * GIB,
            memory_current=16 * GIB,
            memory_stat=f"anon {14 * GIB}\nactive_file {GIB}\ninactive_file {GIB}",
        ),
        cgroup(
            V1,
            memory__memory_limit_in_bytes=16 * GIB,
            memory__memory_usage_in_bytes=15 * GIB,
            memory__memory_stat=f"inactive_file 0\ntotal_inactive_file {GIB}",
        ),
    ],
)
def test_memory_in_use_is_left_alone_but_cached_files_are_not(octavo, model, machine, files):
    machine(files)
    for flags in ([], ["--gpu-memory-utilization", 0.9]):
        plan = octavo.plan(model("135m"), *flags)
        assert 1.9 * GIB < plan["peak_bytes"] + plan["server_bytes"] <= 2 * GIB
    assert "2.00 GiB free" in octavo.refusal(model("135m"), "--kv-cache-memory-bytes", "2G")


def install_nvidia_smi(machine, *lines, status=0):
    script = "\n".join(["#!/bin/sh", *(f"echo '{line}'" for line in lines), f"exit {status}"])
    (machine({"bin/nvidia-smi": script}) / "bin/nvidia-smi").chmod(0o755)


def test_an_unlisted_nvidia_gpu_is_probed(octavo, model, machine, monkeypatch):
    install_nvidia_smi(
        machine,
        "0, GPU-aa11, 46068, 45000, 8.9, NVIDIA L40S",
        "1, GPU-bb22, 16384, 8192, 7.0, Tesla V100-SXM2-16GB",
        "2, GPU-cc33, [N/A], [N/A], 12.1, NVIDIA GB10",
    )
    command = [model("1b"), "--device", "cuda"]
    plan = octavo.plan(*command)
    assert (plan["device"], plan["memory_bytes"]) == ("NVIDIA L40S", 46068 * 2**20)
    assert "1 x NVIDIA L40S" in octavo("devices")
    assert octavo.plan(*command, "-tp", 2)["peak_bytes"] <= 8 * GIB  # what the fuller has free
    for visible in ("1,0", "GPU-bb"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert octavo.plan(*command)["dtype"] == "float16"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "no NVIDIA GPU" in octavo.refusal(*command)


@pytest.mark.parametrize(
    ("files", "device"),
    [
        (["torch/lib/libtorch_cuda.so", "triton/__init__.py"], "NVIDIA L4"),
        (["torch/lib/libtorch_cpu.so", "triton/__init__.py"], "cpu"),
        (["torch/lib/libtorch_hip.so", "triton/__init__.py"], "cpu"),
        (["torch/lib/libtorch_cuda.so"], "cpu"),
        ([], "cpu"),
    ],
)
def test_auto_takes_a_gpu_or_says_what_it_lacks(octavo, model, machine, monkeypatch, files, device):
    install_nvidia_smi(machine, "0, GPU-aa11, 23034, 22000, 8.9, NVIDIA L4")
    root = machine(dict.fromkeys(files, ""))

    def find_spec(name):
        return SimpleNamespace(origin=root / name / "x.py") if (root / name).exists() else None

    monkeypatch.setattr("importlib.util.find_spec", find_spec)
    plan = octavo.plan(model("1b"))
    assert plan["device"] == device
    assert ("octavo[gpu]" in "".join(plan["warnings"])) == (device == "cpu")
    assert octavo.plan(model("1b"), "--device", "cpu")["warnings"] == []


@pytest.mark.parametrize(
    ("version", "target", "fp8"),
    [
        (90402, "gfx942", "fp8_e4m3fnuz"),
        (90010, "gfx90a", "fp8_e4m3"),
        (120001, "gfx1201", "fp8_e4m3"),
    ],
)
def test_an_amd_gpu_is_probed(octavo, model, machine, version, target, fp8):
    nodes, card = "sys/class/kfd/kfd/topology/nodes", "sys/class/drm/renderD129/device"
    machine(
        {
            f"{nodes}/0/properties": "gfx_target_version 0\ndrm_render_minor 0",
            f"{nodes}/1/properties": f"gfx_target_version {version}\ndrm_render_minor 129",
            f"{card}/mem_info_vram_total": 256 * GIB,
            f"{card}/mem_info_vram_used": 56 * GIB,
        }
    )
    plan = octavo.plan(model("8b"), "--device", "rocm", "--kv-cache-dtype", "fp8")
    assert (plan["device"], plan["kv_cache_dtype"]) == (f"AMD {target}", fp8)
    assert 199 * GIB < plan["peak_bytes"] <= 200 * GIB


def test_a_tpu_is_found_on_the_pci_bus(octavo, model, machine):
    slot = "sys/bus/pci/devices/0000:00:04.0"
    machine({f"{slot}/vendor": "0x1ae0", f"{slot}/device": "0x006f"})
    assert octavo.plan(model("8b"), "--device", "tpu")["device"] == "tpu-v6e"


@pytest.mark.parametrize("kind", ["cuda", "rocm", "tpu"])
def test_an_absent_kind_of_device_points_to_the_table(octavo, model, machine, kind):
    install_nvidia_smi(machine, "NVIDIA-SMI has failed", status=9)
    assert "octavo devices" in octavo.refusal(model("1b"), "--device", kind)
