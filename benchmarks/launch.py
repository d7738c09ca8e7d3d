"""Runs `octavo serve` on a free loopback port, for the scripts beside this one."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

OCTAVO = [sys.executable, "-m", "octavo"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def serve(*flags: str) -> Iterator[tuple[str, int]]:
    """Yields the server's address and its process id."""
    with tempfile.NamedTemporaryFile("a") as log:
        process = subprocess.Popen([*OCTAVO, "serve", *flags, "--port", "0"], stderr=log)
        try:
            while not (found := re.search(r"Serving .* at (\S+)", Path(log.name).read_text())):
                if process.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.1)
            yield found[1], process.pid
        finally:
            process.kill()
            process.wait()
        if "Traceback" in (text := Path(log.name).read_text()):
            sys.exit(text[text.index("Traceback") :][:4000])
