"""Starts ranks as child processes."""

import os
import socket
import subprocess
from contextlib import suppress

from octavo.distributed.placement import Node
from octavo.distributed.spawn import spawn
from octavo.spec.errors import describe_exit
from octavo.spec.plan import Plan


class Children:
    def __init__(self, plan: Plan) -> None:
        self.nodes = [Node("", socket.gethostname(), plan.device.threads)] * plan.ranks
        self._processes: list[subprocess.Popen] = []

    def start(self) -> list[socket.socket]:
        connections = []
        for index in range(len(self.nodes)):
            # In a group of its own it gets no Ctrl-C, and if it is stopped when it is orphaned,
            # the kernel hangs it up.
            arguments = ("octavo.distributed.worker", index, os.getpid())
            process, connection = spawn(*arguments, process_group=0)
            self._processes.append(process)
            connections.append(connection)
        return connections

    def fate(self, index: int) -> str:
        with suppress(subprocess.TimeoutExpired):  # freeing much memory takes a while
            return describe_exit(self._processes[index].wait(2))
        return "has ended"

    def end(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):  # a driver may not let it go
                process.wait(30)
