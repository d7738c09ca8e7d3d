"""Installs the embedders, and keeps each in a process that is suspended while another runs."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
from contest.install import Folder, log
from contest.processes import EngineError
from huggingface_hub import snapshot_download

_FILES = ["*.json", "vocab.txt", "model.safetensors"]
_LOCAL = ("octavo", "sentence-transformers")  # they share this environment


def fetch(folder: Folder, name: str) -> Path:
    """A copy, beside which the peers keep their exports."""
    if not ((path := folder.model(name)) / "model.safetensors").exists():
        source = snapshot_download(name, allow_patterns=_FILES, ignore_patterns=["onnx/*"])
        shutil.copytree(source, path, dirs_exist_ok=True)
    return path


class Embedder:
    def __init__(
        self, folder: Folder, engine: str, model: Path, precision: str, length: int
    ) -> None:
        if engine not in _LOCAL:
            folder.install(engine)
        log(f"  starting {engine} in {precision}")
        self._log = folder.root / "logs" / f"{engine},{model.name},{precision}.log"
        arguments = Path(__file__).with_name("worker.py"), engine, model, precision, length
        with self._log.open("w") as file:
            self._process = subprocess.Popen(
                folder.command("octavo" if engine in _LOCAL else engine, *arguments),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                text=True,
                env=os.environ | {"HF_HUB_OFFLINE": "1"},
                process_group=0,
            )

    def run(self, texts: list[str], batch: int) -> tuple[float, np.ndarray]:
        """The seconds, and the vectors."""
        process = self._process
        try:
            os.killpg(process.pid, signal.SIGCONT)
            print(json.dumps([texts, batch]), file=process.stdin, flush=True)
            seconds, vectors = json.loads(process.stdout.readline())
            os.killpg(process.pid, signal.SIGSTOP)
        except (OSError, ValueError):
            raise EngineError(f"An engine failed. See {self._log}") from None
        return seconds, np.array(vectors)

    def close(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
