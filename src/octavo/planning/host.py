"""What this machine offers: the impure inputs of planning."""

import importlib.util
import os
from dataclasses import replace
from pathlib import Path

from octavo.distributed import cores
from octavo.planning import accelerators, cgroups, sysfs
from octavo.planning.visibility import UnusableError
from octavo.spec import values
from octavo.spec.devices import CHIPS, KIB, MIB, Device
from octavo.spec.errors import OctavoError
from octavo.spec.formats import Encoding
from octavo.spec.options import EngineOptions

ROOT = Path("/")
_GPU_BUILDS = {"cuda": ("CUDA", "libtorch_cuda.so"), "rocm": ("ROCm", "libtorch_hip.so")}
_NOT_FOUND = {
    "cuda": "there is no NVIDIA GPU that this process may use",
    "rocm": "/sys/class/kfd shows no AMD GPU that this process may use",
    "tpu": "the PCI bus has no TPU that Octavo knows",
}


def probe(options: EngineOptions) -> Device:
    """The device that the options name: from the table, or as it is now if it is present."""
    name = options.device
    if name in CHIPS:
        return CHIPS[name].device
    if name == "auto":
        return _best(options)
    if name not in accelerators.FINDERS:
        return _processors(options)
    try:
        if found := accelerators.FINDERS[name](ROOT):
            return _fullest(options, found)
        problem = f"{_NOT_FOUND[name]}. Pass"
    except UnusableError as error:
        problem = f"{error} Or pass"
    raise OctavoError(
        f"--device {name}: {problem} --device cpu or, to plan for an absent device, a name from "
        "`octavo devices`."
    )


def _best(options: EngineOptions) -> Device:
    """An accelerator that the installed packages can drive, or else the CPU and the reason."""
    reasons = []
    for kind, find in accelerators.FINDERS.items():
        chip = "TPU" if kind == "tpu" else "GPU"
        try:
            found = find(ROOT)
        except UnusableError as error:
            reasons.append(f"since no {chip} can be used: {error}")
            continue
        if not found:
            continue
        if not (fix := _tpu_needs(options) if kind == "tpu" else _gpu_needs(kind)):
            return _fullest(options, found)
        reasons.append(f"though there is a {chip} ({found[0].name}). To use it, {fix}.")
    words = "Running on the CPU, {} To stay on the CPU, pass --device cpu."
    return replace(_processors(options), warnings=tuple(map(words.format, reasons)))


def _gpu_needs(kind: str) -> str | None:
    label, library = _GPU_BUILDS[kind]
    if importlib.util.find_spec("triton") and _torch_has(library):
        return None
    return f'run pip install "octavo[gpu]" with a PyTorch that is built for {label}'


def _tpu_needs(options: EngineOptions) -> str | None:
    if not all(map(importlib.util.find_spec, ("jax", "libtpu"))):
        return 'run pip install "octavo[tpu]"'
    if "tpu" not in (os.environ.get("JAX_PLATFORMS") or "tpu").split(","):
        return "unset JAX_PLATFORMS"
    if options.pipeline_parallel_size > 1 or options.uses_ray:
        return "leave out -pp and --distributed-executor-backend"
    return None


def _fullest(options: EngineOptions, found: list[Device]) -> Device:
    used = found[: options.ranks]
    return min(used, key=lambda each: each.free_bytes or 0)


def _processors(options: EngineOptions) -> Device:
    device = cpu(options.cpu_isa)
    backend = "reference" if options.device == "reference" else "cpu"
    threads = options.cpu_threads or device.threads
    return replace(device, name=backend, backend=backend, threads=threads)


def cpu(isa: str = "auto") -> Device:
    system = sysfs.table(ROOT / "proc/meminfo")
    memory = system.get("MemTotal", 0) * KIB
    memory = memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free, limit = system.get("MemAvailable", memory // KIB) * KIB, ""
    if group := cgroups.memory(ROOT):
        free = min(free, group.free)
        if group.limit < memory:
            memory, limit = group.limit, "the cgroup limit"
    # Rounded down: threads beyond the quota get the whole pool throttled.
    threads = max(int(min(sum(physical_cores()), cgroups.cores(ROOT) or float("inf"))), 1)
    bf16 = isa in ("auto", "amx", "avx512bf16") and "avx512_bf16" in cpu_fact("flags").split()
    l2 = sysfs.text(ROOT / "sys/devices/system/cpu/cpu0/cache/index2/size").removesuffix("K")
    return Device(
        name="cpu",
        backend="cpu",
        memory_bytes=memory,
        threads=threads,
        isa=isa,
        on_chip_bytes=int(l2) * KIB if l2.isdecimal() else 0,
        native=(Encoding.FLOAT32, Encoding.BFLOAT16) if bf16 else (Encoding.FLOAT32,),
        free_bytes=_steady(free),
        limit=limit,
        torch_bytes=_torch_bytes(),
    )


def physical_cores() -> list[int]:
    """How many this process may use on each NUMA node. A core's threads share its vector units."""
    siblings = cores.siblings(ROOT / cores.CPUS)
    return [len(set(node) - siblings) for node in cores.usable(ROOT / cores.CPUS)]


def cpu_fact(name: str) -> str:
    """A line of /proc/cpuinfo, for the first core."""
    lines = (line.partition(":") for line in sysfs.text(ROOT / "proc/cpuinfo").splitlines())
    return next((value.strip() for key, _, value in lines if key.strip() == name), "")


def with_environment(options: EngineOptions) -> EngineOptions:
    """Applies the variable with which vLLM scripts size a CPU's cache, in GiB."""
    space = os.environ.get("VLLM_CPU_KVCACHE_SPACE", "").strip()
    if space in ("", "0") or options.kv_cache_memory_bytes:
        return options
    try:
        size = values.positive(2**20)(space) * 2**30
    except ValueError as error:
        raise OctavoError(f"VLLM_CPU_KVCACHE_SPACE {error}") from None
    return replace(options, kv_cache_memory_bytes=max(int(size), 1))


def _steady(free: int) -> int:
    """Rounds down by up to 3%, so that one run after another mostly gets the same plan."""
    noise = max(free.bit_length() - 6, 0)
    return free >> noise << noise


def _torch_has(library: str) -> bool:
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and (Path(spec.origin).with_name("lib") / library).exists())


def _torch_bytes() -> int:
    if any(_torch_has(library) for _, library in _GPU_BUILDS.values()):
        return 640 * MIB  # an allowance
    return 216 * MIB if importlib.util.find_spec("torch") else 0  # measured
