"""This process's connection to Ray: the caller's own, one to `RAY_ADDRESS`, or a local Ray."""

import importlib.util
import logging
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from octavo.console import log
from octavo.distributed import gpu_variables
from octavo.spec.errors import OctavoError, first_line, shown
from octavo.spec.plan import Plan

_CONNECT_SECONDS = 10
_OBJECT_STORE_BYTES = 80 * 2**20  # about the least that Ray takes: nothing goes through it

_lock = threading.RLock()
_users = 0
_opened = ExitStack()  # holds something only if the connection is ours
_local = False


def has_cluster() -> bool:
    """Whether ranks would go to a Ray that is not started here, and so to any machine."""
    with _lock:
        return not _local if _connected() else _address() is not None


def _connected() -> bool:
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized())


def _address() -> str | None:
    address = os.environ.get("RAY_ADDRESS", "").strip()
    return None if address in ("", "local") else address


@contextmanager
def session(plan: Plan | None) -> Iterator[bool]:
    """Yields whether Ray is one that was started here, for a plan. It ends with its last user."""
    global _users, _local
    if importlib.util.find_spec("ray") is None:
        raise OctavoError(
            "--distributed-executor-backend ray needs Ray. Run pip install 'octavo[distributed]', "
            "or pass mp to stay on this host."
        )
    with _lock:
        if not _connected():
            address = _address()
            try:
                _start(plan) if plan and not address else _connect(address or "auto")
            except BaseException:
                _opened.close()
                raise
            _local = bool(plan and not address)
        _users += 1
    try:
        yield _local
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _local = False
                _opened.close()


def _connect(address: str) -> None:
    fix = "Set it to a head node's host:port, or unset it to start Ray on this host."
    if "://" in address:
        raise OctavoError(
            f"RAY_ADDRESS is {shown(address)}, but Octavo must run on a node of the cluster. {fix}"
        )
    try:
        if address != "auto":  # Ray itself would try for many minutes
            place = urlsplit(f"//{address}")
            socket.create_connection((place.hostname, place.port or 0), _CONNECT_SECONDS).close()
        _init(address=address)
    except Exception as error:
        raise OctavoError(
            f"cannot join Ray at RAY_ADDRESS={shown(address)}: {first_line(error)}. {fix}"
        ) from None


def _start(plan: Plan) -> None:
    """On loopback alone, behind a token, and asking nothing of the network."""
    log.info("RAY_ADDRESS names no cluster, so Ray starts on this host")
    # Unless it finds this file in its home, Ray looks for a cloud's metadata server.
    home = Path(_opened.enter_context(tempfile.TemporaryDirectory(prefix="octavo-ray-")))
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    settings = {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    } | gpu_variables.for_ray(plan.device)
    if "ray" not in sys.modules:  # which reads it once
        os.environ.setdefault("RAY_AUTH_MODE", "token")
    # Ray keeps the first token that it sees, so any later Ray of this process needs the same.
    if (usual := Path.home() / ".ray/auth_token").exists():
        settings["RAY_AUTH_TOKEN_PATH"] = os.environ.get("RAY_AUTH_TOKEN_PATH", str(usual))
    elif "RAY_AUTH_TOKEN_PATH" not in os.environ:
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    try:
        with _environment(settings):
            _init(
                address="local",
                include_dashboard=False,
                num_cpus=plan.device.threads if plan.device.is_host else None,
                num_gpus=0 if plan.device.is_host or plan.interpret else None,
                resources={"TPU": 0},
                object_store_memory=_OBJECT_STORE_BYTES,
                _node_ip_address="127.0.0.1",
            )
    except Exception as error:
        raise OctavoError(
            f"cannot start Ray: {first_line(error)}. Pass --distributed-executor-backend mp."
        ) from None


def _init(**settings: Any) -> None:
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    _opened.callback(ray.shutdown)
    try:
        ray.init(logging_level=logging.ERROR, **settings)
    finally:
        if handler is not None and signal.getsignal(signal.SIGTERM) is not handler:
            signal.signal(signal.SIGTERM, handler)  # Ray's would cut a server's drain short


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(before)
