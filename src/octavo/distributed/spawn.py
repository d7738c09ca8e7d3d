"""Starts a child process, with a socket that only the two hold."""

import os
import socket
import subprocess
import sys
from typing import Any


def spawn(module: str, *arguments: int, **settings: Any) -> tuple[subprocess.Popen, socket.socket]:
    """Runs a module as this process would. Its first argument is the other end of the socket."""
    ours, theirs = socket.socketpair()
    flags = ["-P", *["-O"] * sys.flags.optimize]
    with theirs:
        process = subprocess.Popen(
            [sys.executable, *flags, "-m", module, *map(str, (theirs.fileno(), *arguments))],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            **settings,
        )
    return process, ours
