"""What each engine's quantized weights take in memory, and what they cost in accuracy."""

import functools
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from contest.field import SMALL, Settings
from contest.install import HERE, Folder, converted, log
from contest.processes import EngineError, Setup, evaluation_tokens
from contest.results import Quality
from octavo.planning.prepare import prepare
from octavo.spec.options import EngineOptions

_TOKENS = 1024


class Evaluator:
    """Some models have random weights, so the small one stands in for all in the KL."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._divergences: dict[str, float] = {}

    def quality(self, engine: str, model: str, settings: Settings) -> Quality:
        setup = Setup(engine, SMALL, settings)
        if str(setup) not in self._divergences:
            self._divergences[str(setup)] = kl = self._divergence(setup)
            log(f"  KL of {setup}: {kl:.4f}")
        sizes = (_bytes(engine, self._folder.model(each), settings) for each in (model, SMALL))
        return Quality(*sizes, self._divergences[str(setup)])

    def _divergence(self, setup: Setup) -> float:
        found = self._logprobs(setup)
        return float((np.exp(self._true) * (self._true - found)).sum(-1).mean())

    @functools.cached_property
    def _true(self) -> np.ndarray:
        return self._logprobs(Setup("transformers", SMALL, {}))

    def _logprobs(self, setup: Setup) -> np.ndarray:
        model, tokens = self._folder.model(setup.model), json.dumps(evaluation_tokens()[:_TOKENS])
        arguments = HERE / "worker.py", setup.engine, model, json.dumps(setup.settings), tokens
        path = self._folder.root / "logs" / f"{setup},logits.log"
        with tempfile.NamedTemporaryFile(suffix=".npy", dir=self._folder.root) as file:
            command = self._folder.command(setup.engine, *arguments, file.name)
            with path.open("w") as output:
                if subprocess.run(command, stdout=output, stderr=output).returncode:
                    raise EngineError(f"{setup.engine} gave no logits. See {path}")
            logits = np.load(file.name)
        logits -= logits.max(-1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def _bytes(engine: str, model: Path, settings: Settings) -> int:
    """A peer's file holds next to nothing but its weights."""
    if engine == "octavo":
        return prepare(EngineOptions(model=str(model), device="cpu", **settings))[1].weights_bytes
    name = {"openvino": "openvino_model.bin", "vllm": "model.safetensors"}.get(engine, "")
    return (converted(engine, model, settings) / name).stat().st_size
