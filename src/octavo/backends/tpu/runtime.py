"""Checks JAX and libtpu, and finds devices: present, absent, or played by the CPU."""

import contextlib
import importlib
import math
import os
import re
import threading
from concurrent.futures import Future
from importlib import metadata
from pathlib import Path
from typing import Any

from octavo.backends.tpu.topology import isolate_host
from octavo.spec.errors import OctavoError, first_line
from octavo.spec.plan import Plan

_OLDEST = {"jax": "0.10.2", "libtpu": "0.0.42"}
_INSTALL = 'Run: pip install "octavo[tpu]"'
_START_SECONDS = 300
_VIRTUAL_DEVICES = 8  # JAX fixes their number once, and a later model may want more than this one

# Without these, libtpu asks a cloud's metadata server what it runs on, and locks the chips.
_OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def present_devices(plan: Plan) -> list[Any]:
    isolate_host(os.environ)
    jax, found = _import_jax(with_libtpu=True), Future[list[Any]]()

    def start() -> None:
        try:
            found.set_result(jax.local_devices(backend="tpu"))
        except Exception as error:
            found.set_exception(error)

    threading.Thread(target=start, daemon=True).start()  # libtpu's own wait cannot be cut short
    try:
        devices = found.result(_START_SECONDS)
    except TimeoutError:
        raise OctavoError(
            f"the TPU did not start in {_START_SECONDS} s, and may be waiting for its slice's "
            "other hosts. Use a slice of one host, such as a v6e-8."
        ) from None
    except RuntimeError as error:
        raise OctavoError(
            f"JAX cannot use the TPU ({first_line(error)}). End any other program that holds it, "
            "and check that JAX_PLATFORMS is unset."
        ) from None
    return _take(devices, plan.ranks, f"Pass {len(devices)} or less")


def virtual_devices(plan: Plan) -> list[Any]:
    jax = _import_offline(with_libtpu=False)
    with contextlib.suppress(RuntimeError):  # JAX is running already
        jax.config.update("jax_num_cpu_devices", max(plan.ranks, _VIRTUAL_DEVICES))
    return _take(jax.devices("cpu"), plan.ranks, f"Set JAX_NUM_CPU_DEVICES={plan.ranks}")


def _take(devices: list[Any], ranks: int, fix: str) -> list[Any]:
    if len(devices) < ranks:
        raise OctavoError(
            f"--tensor-parallel-size is {ranks}, but JAX has {len(devices)} devices. {fix}."
        )
    return devices[:ranks]


def absent_devices(plan: Plan) -> list[Any]:
    """Devices that can be compiled for, from the smallest slice that has enough."""
    _import_offline(with_libtpu=True)
    from jax.experimental import topologies

    chip = plan.device.isa
    sides = [2, 2] if chip in ("v5e", "v6e") else [2, 2, 1]
    while math.prod(sides) * (2 if chip == "v7x" else 1) < plan.ranks:
        sides[max(i for i, side in enumerate(sides) if side == min(sides))] *= 2
    name = f"{'tpu7x' if chip == 'v7x' else chip}:{'x'.join(map(str, sides))}"
    # These two run as one device of two cores, which share the chip's memory.
    settings = {"chip_config_name": "megacore"} if chip in ("v4", "v5p") else {}
    return list(topologies.get_topology_desc(name, "tpu", **settings).devices[: plan.ranks])


def keep_compilations() -> None:
    """Turns on JAX's persistent cache, unless the user has given it a place."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        folder = os.environ.get("VLLM_XLA_CACHE_PATH") or str(home / "octavo" / "xla")
        jax.config.update("jax_compilation_cache_dir", folder)


def _import_offline(with_libtpu: bool) -> Any:
    os.environ.update(_OFFLINE)
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    jax = _import_jax(with_libtpu)
    jax.config.update("jax_platforms", "cpu")  # in case it was imported before
    return jax


def _import_jax(with_libtpu: bool) -> Any:
    try:
        jax = importlib.import_module("jax")
    except (ImportError, RuntimeError) as error:  # the second from a jaxlib that does not match
        raise _lacking("jax", f"it cannot be imported ({first_line(error)})") from None
    _check("jax", jax.__version__)
    if with_libtpu:
        try:
            _check("libtpu", metadata.version("libtpu"))
        except metadata.PackageNotFoundError:
            raise _lacking("libtpu", "it is not installed") from None
    return jax


def _check(package: str, version: str) -> None:
    def numbers(text: str) -> list[int]:
        return [int(each) for each in re.findall(r"\d+", text)[:3]]

    if numbers(version) < numbers(_OLDEST[package]):
        raise _lacking(package, f"{version} is installed")


def _lacking(package: str, problem: str) -> OctavoError:
    needs = f"the TPU back end needs {package} {_OLDEST[package]} or newer"
    return OctavoError(f"{needs}, but {problem}. {_INSTALL}")
