"""What `adapter_config.json` says. A setting that is on and unknown may change the result."""

import math
from pathlib import Path
from typing import Any

import regex  # type: ignore[import-untyped]  # unlike `re`, it can give up on a pattern

from octavo.spec.errors import OctavoError, shown
from octavo.spec.fields import Fields
from octavo.spec.files import read_json

MERGE = "Merge the adapter into its base with PEFT's merge_and_unload, and serve that model."

_LARGEST_FILE = 2**20
_MOST_PATTERNS, _LONGEST_PATTERN = 4096, 1024
_SECONDS = 1  # to match a pattern
# A count would be unrolled as the pattern compiles, and no time limit holds there.
_COUNTED = regex.compile(r"\{[\d,]*\d{2}[\d,]*\}|\}.*\}.*\}")

# These concern training, or choose the modules, which the tensors' names tell.
_INERT = """
    task_type auto_mapping peft_version revision inference_mode lora_dropout fan_in_fan_out
    layers_pattern megatron_core megatron_config runtime_config qalora_group_size loftq_config
    eva_config corda_config astra_config lora_ga_config ensure_weight_tying target_modules_to_tie
"""
_READ = """
    peft_type r lora_alpha use_rslora rank_pattern alpha_pattern bias init_lora_weights
    base_model_name_or_path target_modules target_parameters exclude_modules layers_to_transform
"""
_KNOWN = frozenset((_INERT + _READ).split())
_MEANINGS = {
    "use_dora": "DoRA",
    "lora_bias": "biases",
    "modules_to_save": "whole modules in an adapter",
    "trainable_token_indices": "retrained tokens",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
}
_UNKNOWN = (
    "that setting. If it changes no result, remove it from adapter_config.json. Otherwise merge "
    "the adapter into its base."
)
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


class Settings(Fields):
    def __init__(self, path: Path) -> None:
        super().__init__(_read(path), path.name, "Fix the file, or save the adapter again.")
        self._refuse_variants()
        self.base: str = self.get("base_model_name_or_path", str, "")
        self._rank, self._alpha = self.size("r", 8), self._real("lora_alpha", 8)
        self._stabilized = self.get("use_rslora", bool, False)
        ranks, alphas = self.get("rank_pattern", dict, {}), self.get("alpha_pattern", dict, {})
        self._ranks, self._alphas = self._compile(ranks), self._compile(alphas)
        for key, value in ranks.items():
            if type(value) is not int or value < 1:
                self.refuse(f"rank_pattern gives {shown(key)} the rank {shown(value)}")
        for key, value in alphas.items():
            self._real(f"alpha_pattern's {shown(key)}", value)
        self._parameters = self._endings("target_parameters")

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        name = f"{module}.weight" if self.targets_parameter(module) else module
        rank = self._first(self._ranks, name, self._rank)
        alpha = self._first(self._alphas, name, self._alpha)
        return rank, alpha / (math.sqrt(rank) if self._stabilized else rank)

    def targets_parameter(self, module: str) -> bool:
        """As PEFT reaches a router, which is no `Linear` in Transformers."""
        return f".{module}.weight".endswith(self._parameters)

    def targets_in_every_layer(self) -> tuple[str, ...]:
        """The endings of the modules, as far as it is plain that no layer was left out."""
        chosen = self.raw.get("layers_to_transform") not in (None, [])
        return () if chosen or self.raw.get("exclude_modules") else self._endings("target_modules")

    def _refuse_variants(self) -> None:
        if (kind := self.get("peft_type", str)).upper() != "LORA":
            raise OctavoError(f"its peft_type is {shown(kind)}, and Octavo has only LORA. {MERGE}")
        if self.word("bias") not in ("", "none"):
            raise OctavoError(f"bias is {shown(self.raw['bias'])}: it retrains biases. {MERGE}")
        init = self.raw.get("init_lora_weights") or False
        if str(init).lower() not in _INITS_THAT_KEEP_THE_BASE:
            raise OctavoError(
                f"init_lora_weights is {shown(init)}, which changed the base's weights before "
                "training. Save it with PEFT's path_initial_model_for_weight_conversion, or merge "
                "it into its base."
            )
        for key, value in self.raw.items():
            if value and key not in _KNOWN:
                what = f"{_MEANINGS[key]}. {MERGE}" if key in _MEANINGS else _UNKNOWN
                raise OctavoError(
                    f"{shown(key)} is {shown(value)}, and Octavo does not have {what}"
                )

    def _real(self, key: str, default: Any) -> float:
        value = default if self.raw.get(key) is None else self.raw[key]
        if type(value) not in (int, float) or not abs(value) < 1e30:
            self.refuse(f"{key} must be a number, not {shown(value)}")
        return float(value)

    def _endings(self, key: str) -> tuple[str, ...]:
        names = self.raw.get(key)
        return tuple(f".{each}" for each in names) if isinstance(names, list) else ()

    def _compile(self, values: dict[str, Any]) -> list[tuple[Any, Any]]:
        if len(values) > _MOST_PATTERNS:
            self.refuse(f"it has more than {_MOST_PATTERNS} patterns")
        compiled = []
        for key, value in values.items():
            if len(key) > _LONGEST_PATTERN or _COUNTED.search(key):
                self.refuse(f"the pattern {shown(key)} is too long, or has too many repeats")
            try:
                compiled.append((regex.compile(rf"(?:^|\.)(?:{key})$"), value))
            except (regex.error, RecursionError):
                self.refuse(f"the pattern {shown(key)} is no regular expression")
        return compiled

    def _first(self, patterns: list[tuple[Any, Any]], name: str, default: Any) -> Any:
        try:
            return next((v for each, v in patterns if each.search(name, timeout=_SECONDS)), default)
        except TimeoutError:
            self.refuse(f"a pattern takes over {_SECONDS} s to match {shown(name)}")


def _read(path: Path) -> Any:
    try:
        if path.stat().st_size <= _LARGEST_FILE:
            return read_json(path)
    except OctavoError:
        raise
    except (OSError, ValueError, RecursionError):
        raise OctavoError(f"{path} cannot be read as JSON. Save the adapter again.") from None
    raise OctavoError(f"{path} is over 1 MiB, so it is none of PEFT's. Save the adapter again.")
