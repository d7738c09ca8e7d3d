"""Reads `tokenizer.json` without Transformers, which takes seconds to import.

Transformers picks a class by the model's type and `tokenizer_config.json`. Most classes keep only
the file's vocabulary, and the config may add tokens. So this takes only the files for which the
outcome is known, and leaves all others to Transformers.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from octavo.spec.files import read_json, read_text

TEMPLATES = "additional_chat_templates"  # a folder of named ones, such as tool_use.jinja

_GENERIC, _GPT2, _QWEN2 = "TokenizersBackend", "GPT2Tokenizer", "Qwen2Tokenizer"
_CLASSES = {_GENERIC: _GENERIC, "PreTrainedTokenizer": _GENERIC, _GPT2: _GPT2, _QWEN2: _QWEN2}
# The types of model that get the class that their config names. None stands for no config.json.
_AS_NAMED = {None, "deepseek_v3", "gpt2", "gpt_oss", "lfm2", "lfm2_moe", "lfm2_vl", "llama"}
_AS_NAMED |= {"nemotron_h", "phi", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_vl"}
_AS_NAMED |= {"smollm3"}
# Those that get one class, whichever it names.
_FIXED = dict.fromkeys(("glm", "glm4", "glm4_moe", "minimax_m2", "olmo2", "olmo3"), _GENERIC)
_FIXED |= dict.fromkeys(("granite", "granitemoe", "granitemoehybrid", "phi3"), _GENERIC)
_FIXED |= {"qwen2": _QWEN2}

_END = "<|endoftext|>"
_DEFAULTS = {
    _GENERIC: {},
    _GPT2: dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END),
    _QWEN2: dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END),
}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# The keys of tokenizer_config.json: those that are read, those that change nothing here, and
# those that change nothing while they are off.
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_LISTS = ("additional_special_tokens", "extra_special_tokens")
_SIDES = ("padding_side", "truncation_side")
_SHOWN = {"model_max_length": int(1e30), **dict.fromkeys(_SIDES, "right")}
_KNOWN = {*_ROLES, *_LISTS, *_SHOWN, "added_tokens_decoder", "chat_template", "tokenizer_class"}
_KNOWN |= {"add_bos_token", "add_eos_token", "backend", "clean_up_tokenization_spaces", "errors"}
_KNOWN |= {"is_local", "legacy", "local_files_only", "model_input_names", "processor_class"}
_KNOWN |= {"use_default_system_prompt", "vocab_size"}
_OFF = {"add_prefix_space", "model_specific_special_tokens", "split_special_tokens"}

_MATCHING = ("lstrip", "rstrip", "single_word", "normalized")  # how an added token is found
_BPE_OPTIONS = {"dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix"}
_BPE_OPTIONS |= {"fuse_unk", "byte_fallback", "ignore_merges"}


@dataclass
class DirectTokenizer:
    """What Octavo uses of a tokenizer from Transformers, under the same names."""

    class_name: str
    backend_tokenizer: Any
    special_tokens_map: dict[str, str]
    chat_template: str | dict[str, str] | None
    model_max_length: int
    padding_side: str
    truncation_side: str
    model_input_names: list[str]

    is_fast = True

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    @property
    def added_tokens_decoder(self) -> dict[int, Any]:
        return self.backend_tokenizer.get_added_tokens_decoder()

    @property
    def all_special_ids(self) -> list[int]:
        return [token for token, added in self.added_tokens_decoder.items() if added.special]

    def convert_ids_to_tokens(self, token: int) -> str | None:
        return self.backend_tokenizer.id_to_token(token)

    def convert_tokens_to_ids(self, piece: str) -> int | None:
        return self.backend_tokenizer.token_to_id(piece)


def load(files: list[Path]) -> DirectTokenizer | None:
    """None unless it is sure to give what Transformers would."""
    paths = {file.name: file for file in files if file.parent.name != TEMPLATES}
    config = _read(paths.get("tokenizer_config.json"))
    name = _class_name(_read(paths.get("config.json")), config)
    if name is None or "tokenizer.json" not in paths or not _understood(config, paths):
        return None
    text = read_text(paths["tokenizer.json"])
    try:
        backend = Tokenizer.from_str(text)
    except Exception:  # Transformers may read it still, or else words the error
        return None
    settings = _DEFAULTS[name] | config
    roles = {role: settings[role] for role in _ROLES if settings.get(role) is not None}
    if backend.padding or backend.truncation or not _has_its_tokens(backend, config, roles):
        return None
    if name != _GENERIC and not (_in_order(text) and _rebuild(backend, name)):
        return None
    shown: Any = _SHOWN | {key: config[key] for key in _SHOWN if config.get(key) is not None}
    template = _templates(paths.get("chat_template.jinja"), files, config.get("chat_template"))
    inputs = config.get("model_input_names") or []
    return DirectTokenizer(name, backend, roles, template, **shown, model_input_names=inputs)


def _read(path: Path | None) -> dict[str, Any]:
    return read_json(path) if path else {}


def _class_name(model: dict[str, Any], config: dict[str, Any]) -> str | None:
    kind, named = model.get("model_type"), config.get("tokenizer_class")
    if not isinstance(kind, str | None) or model.keys() & {"tokenizer_class", "model_name"}:
        return None
    if not isinstance(named, str):
        return _GPT2 if kind == "gpt2" else None
    if kind in _FIXED:
        return _FIXED[kind]
    return _CLASSES.get(named.removesuffix("Fast")) if kind in _AS_NAMED else None


def _understood(config: dict[str, Any], paths: dict[str, Path]) -> bool:
    # These files are of an older layout, and are read only if the config lists no added tokens.
    older = paths.keys() & {"special_tokens_map.json", "added_tokens.json"}
    return (
        all(key in _KNOWN or (key in _OFF and not value) for key, value in config.items())
        and all(isinstance(config.get(key) or [], list) for key in _LISTS)
        and isinstance(config.get("chat_template"), str | None)
        and all(config.get(key, "left") in ("left", "right") for key in _SIDES)
        and ("added_tokens_decoder" in config or not older)
    )


def _has_its_tokens(backend: Any, config: dict[str, Any], roles: dict[str, Any]) -> bool:
    """Whether the config neither adds a token to the file's, nor changes one."""
    fields = ("content", "special", *_MATCHING)
    added = {
        str(token): {name: getattr(each, name) for name in fields}
        for token, each in backend.get_added_tokens_decoder().items()
    }
    special = {each["content"] for each in added.values() if each["special"]}
    named = [*roles.values(), *(each for key in _LISTS for each in config.get(key) or ())]
    return config.get("added_tokens_decoder", added) == added and all(
        isinstance(each, str) and each in special for each in named
    )


class _Added(msgspec.Struct):
    id: int


class _File(msgspec.Struct):
    added_tokens: list[_Added] = []


def _in_order(text: str) -> bool:
    """A class numbers added tokens by their ids, and `tokenizers` as they are listed."""
    ids = [each.id for each in msgspec.json.decode(text, type=_File).added_tokens]
    return ids == sorted(set(ids))


def _rebuild(backend: Any, name: str) -> bool:
    """Gives a vocabulary the steps that its class puts in place of the file's."""
    model = backend.model
    if not isinstance(model, models.BPE) or any(getattr(model, each) for each in _BPE_OPTIONS):
        return False
    backend.decoder = decoders.ByteLevel()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name == _GPT2)
    added = backend.get_added_tokens_decoder().values()
    if name == _GPT2:
        backend.pre_tokenizer = to_bytes
        return backend.normalizer is None
    words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    # This class also adds its special tokens anew, which clears their flags.
    flagged = any(getattr(each, flag) for each in added if each.special for flag in _MATCHING)
    return isinstance(backend.normalizer, normalizers.NFC) and not flagged


def _templates(default: Path | None, files: list[Path], configured: str | None) -> Any:
    """One, or several by name. Those in files win over the config's."""
    found = {"default": read_text(default)} if default else {}
    named = (each for each in files if each.parent.name == TEMPLATES and each.suffix == ".jinja")
    found |= {each.stem: read_text(each) for each in named}
    return found["default"] if list(found) == ["default"] else found or configured
