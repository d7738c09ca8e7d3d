"""Transformers' tokenizer and chat templates, and the bytes behind each token."""

import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from octavo.spec.errors import OctavoError, RequestError, first_line, shown
from octavo.spec.files import read_text

FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "config.json",
)
_VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model")

# Byte-level BPE writes a printable byte as itself, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, name: str, files: list[Path]) -> None:
        """`files` are those of `FILES` that the model has."""
        mend = "Pass --tokenizer with one that works, or --skip-tokenizer-init to use token ids."
        if not any(file.name in _VOCABULARIES for file in files):
            raise OctavoError(f"{name} has no tokenizer. {mend}")
        # Without this, Transformers advises users to install PyTorch.
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        from transformers import AutoTokenizer

        # Transformers gets clean copies: it rejects a byte-order mark, and it should see no code.
        with tempfile.TemporaryDirectory() as folder:
            for file in files:
                data = file.read_bytes() if file.suffix == ".model" else read_text(file).encode()
                Path(folder, file.name).write_bytes(data)
            try:
                self.hf: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            except Exception as error:
                problem = first_line(error).replace(folder, name)
                raise OctavoError(
                    f"cannot load the tokenizer of {name} ({problem}). {mend}"
                ) from None
        self.hf.name_or_path = name
        added = self.hf.added_tokens_decoder
        self.special = {*self.hf.all_special_ids, *(i for i in added if added[i].special)}
        self._added: dict[str, int] = {added[i].content: i for i in added}
        self.encode("")  # the first call settles the padding, which threads could not share
        self._bytes: dict[int, bytes] = {}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(self.hf.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def decode(self, tokens: list[int]) -> str:
        return str(self.hf.decode(tokens, clean_up_tokenization_spaces=False))

    def added_token(self, text: str) -> int | None:
        """The id of a tag such as `<think>`, if the tokenizer has one token for it."""
        return self._added.get(text)

    def definition(self) -> str:
        """The text of a `tokenizer.json`, or nothing for a tokenizer that is written in Python."""
        backend = getattr(self.hf, "backend_tokenizer", None)
        return backend.to_str() if backend else ""

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to the text before it. It may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def _find_bytes(self, token: int) -> bytes:
        piece = self.hf.convert_ids_to_tokens(token)
        if piece is None:  # a model's vocabulary may be padded beyond its tokenizer's
            return b""
        # Decoders treat a text's first token differently, so decode it after itself.
        once, twice = (
            self.hf.decode([token] * count, clean_up_tokenization_spaces=False) for count in (1, 2)
        )
        if "\ufffd" in once:
            if re.fullmatch("<0x[0-9A-F]{2}>", piece):
                return bytes.fromhex(piece[3:5])
            if all(character in _BYTE_OF for character in piece):
                return bytes(_BYTE_OF[character] for character in piece)
        return str(twice[len(once) :]).encode()

    def use_template(self, template: str) -> None:
        """Replaces the model's chat template."""
        from jinja2 import TemplateSyntaxError

        self.hf.chat_template = template
        try:
            self.hf.apply_chat_template([{"role": "user", "content": ""}], tokenize=False)
        except TemplateSyntaxError as error:
            raise OctavoError(
                f"line {error.lineno} of the chat template is not valid Jinja: {first_line(error)}."
            ) from None
        except Exception:  # it may rightly refuse this conversation
            return

    def render_chat(
        self, messages: Any, template_kwargs: Mapping[str, Any] | None = None, **settings: Any
    ) -> str:
        """Applies the chat template, in Transformers' sandbox."""
        if not settings.get("chat_template") and not self.hf.chat_template:
            raise RequestError(
                f"{self.hf.name_or_path} has no chat template. Pass one, or use a chat model.",
                "chat_template",
            )
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise RequestError("messages must be a list of at least one message.", "messages")
        plain = [_plain_message(index, message) for index, message in enumerate(messages)]
        if "developer" not in str(settings.get("chat_template") or self.hf.chat_template):
            plain = [m | {"role": "system"} if m["role"] == "developer" else m for m in plain]
        try:
            arguments = settings | dict(template_kwargs or {}) | {"tokenize": False}
            return str(self.hf.apply_chat_template(plain, **arguments))
        except Exception as error:  # a template can raise anything
            raise RequestError(
                f"the chat template failed: {first_line(error)}.", "messages"
            ) from None


def _plain_message(index: int, message: Any) -> dict[str, Any]:
    """The message as templates expect it: content as one string, arguments as objects."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"messages[{index}] must have a role and a content.", "messages")
    content = message.get("content")
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
        if all(isinstance(part, str) for part in parts):
            content = "\n".join(map(str, parts))
    if not isinstance(content, str | None):
        raise RequestError(f"messages[{index}] may hold only text.", "messages")
    plain = {**message, "content": content or ""}
    if isinstance(calls := plain.pop("tool_calls", None), list) and calls:
        plain["tool_calls"] = [_plain_call(index, call) for call in calls]
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])
    return plain


def _plain_call(index: int, call: Any) -> Any:
    match call:
        case {"function": {"arguments": str(text)} as function}:
            try:
                return {**call, "function": {**function, "arguments": json.loads(text or "{}")}}
            except (ValueError, RecursionError):
                raise RequestError(
                    f"messages[{index}] has tool arguments that are not JSON: {shown(text)}.",
                    "messages",
                ) from None
    return call
