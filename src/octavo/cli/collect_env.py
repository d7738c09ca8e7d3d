"""`octavo collect-env`"""

import os
import platform
from importlib import metadata

from octavo import __version__
from octavo.cli.parser import Parser
from octavo.planning import accelerators, cgroups, host, sysfs
from octavo.planning.report import describe_memory
from octavo.spec.errors import first_line

_PACKAGES = (
    *("numpy", "ml_dtypes", "safetensors", "huggingface_hub", "transformers", "tokenizers"),
    *("jinja2", "fastapi", "uvicorn", "pydantic", "torch", "triton", "jax", "libtpu", "ray"),
    "nvidia-ml-py",
)
# Only these variables are shown with their values. Any other may hold a key, an address or a path.
_HARMLESS = (
    *("VLLM_CPU_KVCACHE_SPACE", "OMP_NUM_THREADS", "TOKENIZERS_PARALLELISM", "HF_HUB_OFFLINE"),
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "JAX_PLATFORMS"),
)
_RELEVANT = ("OCTAVO_", "VLLM_", "HF_", "TRANSFORMERS_", "LD_PRELOAD", "HTTP_PROXY", "HTTPS_PROXY")


def run(prog: str, argv: list[str]) -> None:
    Parser(prog, "Prints what a bug report needs: no keys, host names or paths.").read(argv)
    sections = {"System": _system(), "Packages": _packages(), "Environment": _environment()}
    print(f"Octavo {__version__}")
    for title, facts in sections.items():
        print(f"\n{title}")
        for name, value in facts.items():
            print(f"  {name:24} {value}")


def _system() -> dict[str, str]:
    cpu, quota = host.cpu(), cgroups.cores(host.ROOT)
    present, problems = accelerators.present(host.ROOT)
    found = [device for devices in present.values() for device in devices]
    return {
        "platform": platform.platform(),
        "python": f"{platform.python_implementation()} {platform.python_version()}",
        "processor": host.cpu_fact("model name") or platform.machine(),
        "threads": f"{cpu.threads} of {os.cpu_count()}" + (f", quota {quota:g}" if quota else ""),
        "kernels": _kernels(),
        "memory": describe_memory(cpu),
        "huge pages": sysfs.text(host.ROOT / "sys/kernel/mm/transparent_hugepage/enabled"),
        "accelerators": "; ".join(f"{d.name} ({d.isa}, {describe_memory(d)})" for d in found)
        or "none",
    } | ({"accelerator problems": " ".join(problems)} if problems else {})


def _kernels() -> str:
    try:
        from octavo.backends.cpu import kernels

        return ", ".join(kernels.supported())
    except Exception as error:  # a broken installation is what this command is run on
        return first_line(error).replace(os.path.expanduser("~"), "~")


def _packages() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = "not installed"
    return versions


def _environment() -> dict[str, str]:
    return {
        name: ascii(value) if name in _HARMLESS else "set (not shown)"
        for name, value in sorted(os.environ.items())
        if name in _HARMLESS or name.upper().startswith(_RELEVANT)
    }
