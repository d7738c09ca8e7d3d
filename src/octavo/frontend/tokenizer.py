"""A model's tokenizer and chat templates, and the bytes behind each token."""

import functools
import re
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from jinja2 import TemplateSyntaxError
from tokenizers import normalizers

from octavo.checkpoint.folder import VOCABULARIES
from octavo.frontend import direct, pretrained
from octavo.frontend.direct import DirectTokenizer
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
    "vocab.txt",
    "sentencepiece.bpe.model",
    "config.json",
)
_SETTINGS = ("model_max_length", "padding_side", "truncation_side", "chat_template")
_LONGEST_IN_PYTHON = 2**21  # characters

# Byte-level BPE writes a printable byte as itself, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(
        self, name: str, files: list[Path], allow_control_tokens: bool = False, lower: bool = False
    ) -> None:
        """`files` are those of `FILES` that the model has, and those in `direct.TEMPLATES`."""
        if not any(file.name in VOCABULARIES for file in files):
            raise OctavoError(f"{name} has no tokenizer. {pretrained.FIX}")
        self._name, self._trusting, self._lower = name, allow_control_tokens, lower
        loaded, self._loading = direct.load(files), threading.Lock()
        # Kept for `hf`, since by then the files may have changed or gone.
        small = (file for file in files if file.name not in (*VOCABULARIES, "merges.txt"))
        self._texts = {} if loaded is None else {file: read_text(file) for file in small}
        self._use(pretrained.load(name, files) if loaded is None else loaded)
        for file in files:
            if file.name == _PROCESSOR_TEMPLATE and not self._inner.chat_template:
                self._inner.chat_template = read_json(file).get("chat_template")
        added = self._inner.added_tokens_decoder
        self.special = {*self._inner.all_special_ids, *(i for i in added if added[i].special)}
        self._added: dict[str, int] = {added[i].content: i for i in added}
        self._bytes: dict[int, bytes] = {}
        self.content_format = "auto"  # how templates get a message's content

    def _use(self, inner: Any) -> None:
        if self._lower and inner.is_fast:
            steps = [normalizers.Lowercase(), inner.backend_tokenizer.normalizer]
            inner.backend_tokenizer.normalizer = normalizers.Sequence(list(filter(None, steps)))
        elif self._lower:
            raise OctavoError(f"the tokenizer of {self._name} cannot lower texts. {pretrained.FIX}")
        self._inner = inner
        self._template = functools.lru_cache(maxsize=8)(
            functools.partial(Template, inner, trusting=self._trusting)
        )

    @property
    def hf(self) -> Any:
        """Transformers' tokenizer. It does the work from then on, as its caller may change it."""
        with self._loading:
            if isinstance(self._inner, DirectTokenizer):
                vocabulary = {Path("tokenizer.json"): self._inner.backend_tokenizer.to_str()}
                hf = pretrained.load(self._name, [], self._texts | vocabulary)
                hf.chat_template = self._inner.chat_template
                self._use(hf)
        return self._inner

    @property
    def size(self) -> int:
        return len(self._inner)

    def info(self) -> dict[str, Any]:
        """Its class in Transformers, its tokens by their roles, and its settings."""
        inner = self._inner
        name = inner.class_name if isinstance(inner, DirectTokenizer) else type(inner).__name__
        settings = {key: getattr(inner, key, None) for key in _SETTINGS}
        return {"tokenizer_class": name, **inner.special_tokens_map, **settings}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.encode_within(text, sys.maxsize, add_special_tokens) or []

    def encode_within(
        self, text: str, most: int, add_special_tokens: bool = True, reserve: Reserve | None = None
    ) -> list[int] | None:
        """All the ids, which may be somewhat over `most`, or None if they are far more."""
        before, after = self.frame(add_special_tokens)
        ids = self._ids(text, lambda windows: windows.all(most), reserve)
        return None if ids is None else before + ids + after

    def encode_cut(
        self, text: str, count: int, side: str, framed: bool = True, reserve: Reserve | None = None
    ) -> tuple[list[int], bool]:
        """At most `count` ids, and whether the text was cut on that side. Tokens like BOS stay."""
        before, after = self.frame(framed)
        room = max(count - len(before) - len(after), 0)
        read = Windows.last if side == "left" else Windows.first
        ids = self._ids(text, lambda windows: read(windows, room + 1), reserve) or []
        kept = ids[max(len(ids) - room, 0) :] if side == "left" else ids[:room]
        return (before + kept + after)[:count], len(ids) > room

    def frame(self, wanted: bool) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before and after a text."""
        if not wanted:
            return [], []
        framed = self._encoding("a", framed=True)
        ids, added = framed.ids, framed.special_tokens_mask
        start = added.index(0) if 0 in added else len(ids)
        return ids[:start], ids[start + added.count(0) :]

    def pair_frame(self, wanted: bool) -> tuple[list[int], list[int], list[int], int | None]:
        """The tokens before, between and after two texts.

        If the model is to see the second as of type 1, also how many of those between are too.
        """
        framed = self._encoding("a", wanted, "a")
        ids, types, size = framed.ids, framed.type_ids, len(self._plain("a").ids)
        own = [at for at, added in enumerate(framed.special_tokens_mask) if not added]
        if not size or len(own) != 2 * size:
            raise RequestError("this tokenizer cannot make pairs. Pass a --chat-template.")
        between = slice(own[size - 1] + 1, own[size])
        typed = "token_type_ids" in self._inner.model_input_names and types[own[size]] == 1
        return (
            ids[: own[0]],
            ids[between],
            ids[own[-1] + 1 :],
            sum(types[between]) if typed else None,
        )

    def encode_short(self, texts: list[str]) -> list[list[int]]:
        """With no special tokens added, for texts that together fill at most a window."""
        if not isinstance(self._inner, DirectTokenizer):
            found = self._inner(texts, add_special_tokens=False, verbose=False)
            return list(found["input_ids"])
        encodings = self._inner.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [each.ids for each in encodings]

    def _ids(
        self, text: str, read: Callable[[Windows], list[int] | None], reserve: Reserve | None
    ) -> list[int] | None:
        reserve = reserve or _unlimited
        controls, text = (isinstance(text, ChatPrompt) and text.aliased) or (None, text)
        if not self._inner.is_fast:  # it gives no offsets, by which windows are joined
            if len(text) > _LONGEST_IN_PYTHON:
                raise RequestError(
                    f"this tokenizer takes at most {_LONGEST_IN_PYTHON} characters. Shorten the "
                    "prompt, or send token ids.",
                    "prompt",
                )
            reserve(8 * BYTES_PER_ID * len(text))
            return controls.encode_in_python(text) if controls else self._plain(text).ids
        if not controls:
            return read(Windows(text, self._plain, reserve))
        ids = read(Windows(text, controls.encode, reserve))
        return ids and controls.restore(ids)

    def _plain(self, text: str) -> Any:
        return self._encoding(text, framed=False)

    def _encoding(self, text: str, framed: bool, pair: str | None = None) -> Any:
        """An `Encoding`, or from a tokenizer that is written in Python, what there is of one."""
        inner = self._inner
        if isinstance(inner, DirectTokenizer):
            texts = [(text, pair) if pair else text]
            return inner.backend_tokenizer.encode_batch(texts, add_special_tokens=framed)[0]
        masks = {"return_special_tokens_mask": framed or bool(pair), "return_attention_mask": False}
        found = inner(text, pair, add_special_tokens=framed, verbose=False, **masks)
        if inner.is_fast:
            return found.encodings[0]
        return SimpleNamespace(
            ids=found["input_ids"], type_ids=found.get("token_type_ids"), **found
        )

    def decode(self, tokens: list[int]) -> str:
        if self._inner.is_fast:  # for a batch, it releases the GIL
            return str(self._inner.backend_tokenizer.decode_batch([tokens], False)[0])
        return str(self._inner.decode(tokens, clean_up_tokenization_spaces=False))

    def piece(self, token: int) -> str | None:
        """A token as its vocabulary spells it. A model may have ids beyond its tokenizer's."""
        return self._inner.convert_ids_to_tokens(token)

    def token_for(self, role: str) -> int | None:
        """The id of the token with a role such as `eos_token`."""
        piece = self._inner.special_tokens_map.get(role)
        return None if piece is None else self._inner.convert_tokens_to_ids(piece)

    def added_token(self, text: str) -> int | None:
        """The id of a tag such as `<think>`, if the tokenizer has one token for it."""
        return self._added.get(text)

    def definition(self) -> str:
        """The text of a `tokenizer.json`, or nothing for a tokenizer that is written in Python."""
        backend = getattr(self._inner, "backend_tokenizer", None)
        return backend.to_str() if backend else ""

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to the text before it. It may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def _find_bytes(self, token: int) -> bytes:
        if (piece := self.piece(token)) is None:
            return b""
        # Decoders treat a text's first token differently, so decode it after itself.
        decode: Any = self.decode
        if self._inner.is_fast:  # too little work to give up the GIL for
            decode = functools.partial(
                self._inner.backend_tokenizer.decode, skip_special_tokens=False
            )
        once, twice = decode([token]), decode([token, token])
        if "\ufffd" in once:
            if re.fullmatch("<0x[0-9A-F]{2}>", piece):
                return bytes.fromhex(piece[3:5])
            if all(character in _BYTE_OF for character in piece):
                return bytes(_BYTE_OF[character] for character in piece)
        return twice[len(once) :].encode()

    def templates(self) -> str:
        """The text of all its chat templates."""
        given = self._inner.chat_template or ""
        return "\n".join(map(str, given.values())) if isinstance(given, dict) else str(given)

    def use_template(self, template: str) -> None:
        """Replaces the model's chat template."""
        self._inner.chat_template = template
        try:
            pretrained.render(template, [{"role": "user", "content": ""}], {})
        except TemplateSyntaxError as error:
            raise OctavoError(
                f"line {error.lineno} of the chat template is not valid Jinja: {first_line(error)}."
            ) from None
        except (SyntaxError, RecursionError) as error:  # of the Python that it is compiled to
            raise OctavoError(f"the chat template is not valid: {first_line(error)}.") from None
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
        """Applies the chat template.

        `template_kwargs` win over `defaults`, which are the operator's and may hold control tokens.
        """
        trusted = {**settings, **(defaults or {})}
        variables = {"tools": trusted.pop("tools", None), **(template_kwargs or {})}
        chosen = variables.pop("chat_template", None) or trusted.get("chat_template") or None
        source = self._choose(chosen, variables["tools"] is not None)
        if not isinstance(source, str):
            raise RequestError("chat_template must be text.", "chat_template")
        template = self._template(source, self.content_format)
        return template.render(messages, variables, trusted, reserve or _unlimited)

    def _choose(self, chosen: Any, with_tools: bool) -> Any:
        """`chosen` is a template, or the name of one of the model's."""
        own = self._inner.chat_template
        named = own if isinstance(own, dict) else {}
        if chosen:
            return named.get(chosen, chosen) if isinstance(chosen, str) else chosen
        if not own:
            raise RequestError(
                f"{self._name} has no chat template. Pass one, or use a chat model.",
                "chat_template",
            )
        name = "tool_use" if with_tools and "tool_use" in named else "default"
        if named and name not in named:
            raise RequestError(
                f"{self._name} has no default chat template. Choose from {', '.join(named)}.",
                "chat_template",
            )
        return named.get(name, own)


def _unlimited(size: int) -> None:
    """Stands for a budget where there is none."""
