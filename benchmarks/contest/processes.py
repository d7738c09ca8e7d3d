"""Keeps engines loaded, each in a process that is suspended while another runs."""

import contextlib
import functools
import json
import math
import os
import random
import re
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from contest.field import SMALL, Settings, Size
from contest.install import HERE, Folder, log
from octavo.accuracy.texts import EVALUATION

_CUE = 24  # tokens


class EngineError(Exception):
    pass


class Setup(NamedTuple):
    engine: str
    model: str
    settings: Settings

    def __str__(self) -> str:
        settings = (f"{name}={value}" for name, value in self.settings.items())
        return ",".join([self.engine, self.model.rpartition("/")[2], *settings])


class Result(NamedTuple):
    seconds: float
    outputs: list[list[int]] | None  # None if it was cut off


class Engines:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._loaded: dict[str, subprocess.Popen[str]] = {}  # the longest unused first

    def run(self, setup: Setup, size: Size, allowed: float = math.inf) -> Result:
        """Times the same prompts for every engine. Starting and warming up do not count."""
        name = str(setup)
        process = self._loaded[name] = self._loaded.pop(name, None) or self._start(setup)
        try:
            os.killpg(process.pid, signal.SIGCONT)
            # Each time, since the system may drop a suspended process's mapped weights and code.
            _ask(process, Size(size.requests, 2, 2), math.inf)
            result = _ask(process, size, allowed, quotes="lookup" in setup.settings)
            os.killpg(process.pid, signal.SIGSTOP)
        except (EngineError, OSError) as error:
            self.close(name)
            raise EngineError(f"{setup.engine} failed: {error}. See {self._log(setup)}") from None
        return result

    def close(self, name: str) -> None:
        if process := self._loaded.pop(name, None):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def close_all(self) -> None:
        for name in list(self._loaded):
            self.close(name)

    def _log(self, setup: Setup) -> Path:
        return self._folder.root / "logs" / f"{setup}.log"

    def _start(self, setup: Setup) -> subprocess.Popen[str]:
        model = self._folder.model(setup.model)
        # The weights as stored and again in float32, a cache, and the libraries.
        needed = 3 * (model / "model.safetensors").stat().st_size + 2 * 2**30
        while self._loaded and _available_bytes() < needed:
            self.close(next(iter(self._loaded)))
        log(f"  starting {setup}")
        arguments = (HERE / "worker.py", setup.engine, model, json.dumps(setup.settings))
        with self._log(setup).open("w") as file:
            return subprocess.Popen(
                self._folder.command(setup.engine, *arguments),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                text=True,
                process_group=0,
            )


def _ask(
    process: subprocess.Popen[str], size: Size, allowed: float, quotes: bool = False
) -> Result:
    rng = random.Random(0)
    prompts = [rng.choices(range(100, 40_000), k=size.tokens_in) for _ in range(size.requests)]
    prompts = [_quoting(size.tokens_in)] * size.requests if quotes else prompts
    print(json.dumps([prompts, size.tokens_out, allowed]), file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        raise EngineError("its process ended")
    result = Result(*json.loads(line))
    expected = [size.tokens_out] * size.requests
    if result.outputs is not None and list(map(len, result.outputs)) != expected:
        raise EngineError("it wrote the wrong number of tokens")
    return result


def evaluation_tokens() -> list[int]:
    """The text that `octavo eval` reads, for the small model."""
    return _tokenizer().encode(EVALUATION.read_text("utf-8")).ids


def _quoting(length: int) -> list[int]:
    """Some real text, and its start again."""
    tokens, gap = evaluation_tokens(), _tokenizer().encode("\n\n").ids
    cue = [*gap, *tokens[: min(_CUE, length // 4)]]
    return tokens[: length - len(cue)] + cue


@functools.cache
def _tokenizer() -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download(SMALL, "tokenizer.json"))


def _available_bytes() -> int:
    return 1024 * int(re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[1])
