"""The settings that a batch's answers depend on, as the note beside an unfinished output."""

import hashlib
import json
from pathlib import Path
from typing import Any

from octavo.server.core.options import ApiOptions
from octavo.spec.errors import OctavoError
from octavo.spec.files import read_json
from octavo.spec.flags import dashed
from octavo.spec.options import EngineOptions

Settings = dict[str, Any]

_VERSION = 1
# These change how soon an answer comes. Every other flag is taken to change the answer.
_OF_LOAD = {
    "block_size",
    "cpu_threads",
    "disable_log_stats",
    "distributed_executor_backend",
    "download_dir",
    "enable_chunked_prefill",
    "enable_prefix_caching",
    "enable_log_requests",
    "enable_lora",
    "enforce_eager",
    "gpu_memory_utilization",
    "kv_cache_dir",
    "kv_cache_dir_size",
    "kv_cache_memory_bytes",
    "kv_offloading_size",
    "lora_target_modules",
    "max_cpu_loras",
    "max_log_len",
    "max_lora_rank",
    "max_loras",
    "max_num_batched_tokens",
    "max_num_seqs",
    "num_gpu_blocks_override",
    "num_state_slots",
    "request_memory_bytes",
    "scheduling_policy",
    "spec_method",
    "spec_model",
    "spec_tokens",
    "speculative_config",
}
# Notes leave these out, as they ask for nothing.
_OFF: Settings = {"runner": "generate", "convert": "none", "pooler_config": {}, "lora_modules": []}


def settings_of(api: ApiOptions, options: EngineOptions) -> Settings:
    """Without defaults, so that a later release's new flags are no change."""
    settings = {
        name: getattr(given, name)
        for given in (api, options)
        for name, spec in given.flags().items()
        if not spec.inert and name not in _OF_LOAD and getattr(given, name) != spec.default
    }
    settings = {name: value for name, value in settings.items() if _OFF.get(name) != value}
    if template := api.read_template():  # its file may change under the same name
        settings["chat_template"] = hashlib.sha256(ascii(template).encode()).hexdigest()
    return json.loads(json.dumps(settings, default=str))


def stamp(settings: Settings) -> str:
    """Ends each result's id, so that an output tells its runs apart even without its note."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]


def changed_flags(runs: list[Settings], now: Settings) -> list[str]:
    names = {name for run in runs for name in run.keys() | now if run.get(name) != now.get(name)}
    return sorted(map(dashed, names))


def encode_note(runs: list[Settings]) -> bytes:
    return json.dumps({"version": _VERSION, "runs": runs}, indent=2).encode() + b"\n"


def read_note(path: Path) -> list[Settings]:
    """The settings of each run so far. There are none if the note is missing or damaged."""
    try:
        note = read_json(path)
    except OctavoError:
        return []
    if note.get("version", _VERSION) != _VERSION:
        raise OctavoError(f"{path} is from a later release. Upgrade Octavo, or choose another -o.")
    runs = note.get("runs")
    return [run for run in runs if isinstance(run, dict)] if isinstance(runs, list) else []
