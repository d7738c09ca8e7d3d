"""Transformers' tokenizer and chat templates, and the bytes behind each token."""

import functools
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from octavo.frontend.template import ChatPrompt, Template
from octavo.frontend.windows import BYTES_PER_ID, Reserve, Windows
from octavo.spec.errors import OctavoError, RequestError, first_line
from octavo.spec.files import read_json, read_text

_PROCESSOR_TEMPLATE = "chat_template.json"  # of a model that also has a vision tower
FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    _PROCESSOR_TEMPLATE,
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "config.json",
)
TEMPLATES = "additional_chat_templates"  # a folder of named ones, such as tool_use.jinja
_VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model")
_LONGEST_IN_PYTHON = 2**21  # characters

# Byte-level BPE writes a printable byte as itself, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, name: str, files: list[Path], allow_control_tokens: bool = False) -> None:
        """`files` are those of `FILES` that the model has, and those in `TEMPLATES`."""
        fix = "Pass --tokenizer with one that works, or --skip-tokenizer-init to use token ids."
        if not any(file.name in _VOCABULARIES for file in files):
            raise OctavoError(f"{name} has no tokenizer. {fix}")
        # Without this, Transformers advises users to install PyTorch.
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        kinds = (read_json(file).get("model_type") for file in files if file.name == "config.json")
        # Mistral Small 3.1 was published with a wrong pattern for splitting words.
        settings = {"fix_mistral_regex": True} if "mistral3" in kinds else {}
        with _clean_folder(files) as folder:
            from transformers import AutoTokenizer

            try:
                self.hf: Any = AutoTokenizer.from_pretrained(
                    folder, trust_remote_code=False, **settings
                )
            except Exception as error:
                problem = first_line(error).replace(folder, name)
                if "tiktoken" in problem:  # Transformers' last guess at the file's format
                    problem = "tokenizer.model is not a SentencePiece model"
                raise OctavoError(
                    f"cannot load the tokenizer of {name} ({problem}). {fix}"
                ) from None
        self.hf.name_or_path = name
        for file in files:
            if file.name == _PROCESSOR_TEMPLATE and not self.hf.chat_template:
                self.hf.chat_template = read_json(file).get("chat_template")
        added = self.hf.added_tokens_decoder
        self.special = {*self.hf.all_special_ids, *(i for i in added if added[i].special)}
        self._added: dict[str, int] = {added[i].content: i for i in added}
        self.encode("")  # the first call settles the padding, which threads could not share
        self._bytes: dict[int, bytes] = {}
        self.content_format = "auto"  # how templates get a message's content
        self._template = functools.lru_cache(maxsize=8)(
            functools.partial(Template, self.hf, trusting=allow_control_tokens)
        )

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.encode_within(text, sys.maxsize, add_special_tokens) or []

    def encode_within(
        self, text: str, most: int, add_special_tokens: bool = True, reserve: Reserve | None = None
    ) -> list[int] | None:
        """All the ids, which may be somewhat over `most`, or None if they are far more."""
        before, after = self._frame(add_special_tokens)
        ids = self._ids(text, lambda windows: windows.all(most), reserve)
        return None if ids is None else before + ids + after

    def encode_last(
        self, text: str, count: int, add_special_tokens: bool = True, reserve: Reserve | None = None
    ) -> tuple[list[int], bool]:
        """At most `count` ids, and whether the text was cut. Tokens such as BOS stay."""
        before, after = self._frame(add_special_tokens)
        room = max(count - len(before) - len(after), 0)
        ids = self._ids(text, lambda windows: windows.last(room + 1), reserve) or []
        return (before + ids[max(len(ids) - room, 0) :] + after)[:count], len(ids) > room

    def encode_first(
        self, text: str, count: int, add_special_tokens: bool = True, reserve: Reserve | None = None
    ) -> tuple[list[int], bool]:
        """As `encode_last`, but of the text's start."""
        before, after = self._frame(add_special_tokens)
        room = max(count - len(before) - len(after), 0)
        ids = self._ids(text, lambda windows: windows.first(room + 1), reserve) or []
        return (before + ids[:room] + after)[:count], len(ids) > room

    def _frame(self, wanted: bool) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before and after a text."""
        if not wanted:
            return [], []
        framed = self.hf("a", return_special_tokens_mask=True)
        ids, added = framed["input_ids"], framed["special_tokens_mask"]
        start = added.index(0) if 0 in added else len(ids)
        return ids[:start], ids[start + added.count(0) :]

    def _ids(
        self, text: str, read: Callable[[Windows], list[int] | None], reserve: Reserve | None
    ) -> list[int] | None:
        reserve = reserve or _unlimited
        controls, text = (isinstance(text, ChatPrompt) and text.aliased) or (None, text)
        if not self.hf.is_fast:  # it gives no offsets, by which windows are joined
            if len(text) > _LONGEST_IN_PYTHON:
                raise RequestError(
                    f"this tokenizer takes at most {_LONGEST_IN_PYTHON} characters. Shorten the "
                    "prompt, or send token ids.",
                    "prompt",
                )
            reserve(8 * BYTES_PER_ID * len(text))
            return controls.encode_in_python(text) if controls else self._plain(text)["input_ids"]
        if not controls:
            return read(Windows(text, lambda part: self._plain(part).encodings[0], reserve))
        ids = read(Windows(text, controls.encode, reserve))
        return ids and controls.restore(ids)

    def _plain(self, text: str) -> Any:
        return self.hf(text, add_special_tokens=False, return_attention_mask=False, verbose=False)

    def decode(self, tokens: list[int]) -> str:
        if self.hf.is_fast:  # for a batch, it releases the GIL
            return str(self.hf.backend_tokenizer.decode_batch([tokens], False)[0])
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

    def templates(self) -> str:
        """The text of all its chat templates."""
        given = self.hf.chat_template or ""
        return "\n".join(map(str, given.values())) if isinstance(given, dict) else str(given)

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
        self,
        messages: Any,
        template_kwargs: Mapping[str, Any] | None = None,
        *,
        defaults: Mapping[str, Any] | None = None,
        reserve: Reserve | None = None,
        **settings: Any,
    ) -> ChatPrompt:
        """Applies the chat template, in Transformers' sandbox.

        `template_kwargs` win over `defaults`, which are the operator's and may hold control tokens.
        """
        trusted = {**settings, **(defaults or {})}
        variables = {"tools": trusted.pop("tools", None), **(template_kwargs or {})}
        chosen = variables.pop("chat_template", None) or trusted.get("chat_template") or None
        if not chosen and not self.hf.chat_template:
            raise RequestError(
                f"{self.hf.name_or_path} has no chat template. Pass one, or use a chat model.",
                "chat_template",
            )
        try:
            source = self.hf.get_chat_template(chosen, variables["tools"])
        except ValueError as error:
            raise RequestError(f"{first_line(error)}.", "chat_template") from None
        if not isinstance(source, str):
            raise RequestError("chat_template must be text.", "chat_template")
        template = self._template(source, self.content_format)
        return template.render(messages, variables, trusted, reserve or _unlimited)


@contextmanager
def _clean_folder(files: list[Path]) -> Iterator[str]:
    """Transformers rejects a byte-order mark, and should see no code. Links take no space."""
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            Path(folder, TEMPLATES).mkdir()
            for file in files:
                named = file.parent.name == TEMPLATES
                clean = Path(folder, TEMPLATES if named else "", file.name)
                text = file.suffix in (".json", ".jinja", ".txt")
                data = read_text(file).encode() if text else None
                if data is None or data == file.read_bytes():
                    clean.symlink_to(file.resolve())
                else:
                    clean.write_bytes(data)
        except OSError as error:
            raise OctavoError(
                f"cannot make a temporary folder for the tokenizer: {error.strerror}. Free some "
                "space, or set TMPDIR to another folder."
            ) from None
        yield folder


def _unlimited(size: int) -> None:
    """Stands for a budget where there is none."""
