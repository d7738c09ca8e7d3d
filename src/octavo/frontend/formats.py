"""How each family writes its calls and thoughts, under vLLM's names.

`auto` takes the first format of a table whose `signs` are all in the chat template.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

_TAG = re.compile(r"<[^<> ]+>|\[[/A-Z_]+\]")


class Layout(NamedTuple):
    """A picture of a call that begins with its name. A space stands for any whitespace, or none.

    ARGUMENTS are an object in JSON, a `pair` for each, or an object with its strings in `quote`.
    """

    call: str
    pair: str = ""
    quote: str = ""
    padding: str = ""  # around a VALUE, and no part of it


class ToolFormat(NamedTuple):
    """After its opener, any format may also have calls in JSON, or laid out as `FUNCTION`."""

    opener: str
    closer: str = ""
    layout: Layout = Layout("")
    bare: bool = False  # a reply may also start with a call and no opener
    name_first: bool = False  # a call may also be written name[CALL_ID]id[ARGS]{…}
    python: bool = False  # or name(key=value)
    other_opener: str = ""
    stops: tuple[str, ...] = ()  # tokens that end the model's turn, whatever its config lists
    signs: tuple[str, ...] = ()

    @property
    def openers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opener, self.other_opener)))

    @property
    def markers(self) -> tuple[str, ...]:
        """Text that must reach the parser even if it is a special token."""
        inner = (CALL_ID, ARGS) if self.name_first else ()
        return _tags(*self.openers, self.closer, *self.layout, *inner)

    def may_begin_with(self, character: str) -> bool:
        """Tells a call from a mention of its opener."""
        named = self.name_first or self.python or self.layout.call[:1].isalpha()
        return character in ("{", "[", "<") or (named and character.isalpha())


class ThoughtFormat(NamedTuple):
    starts: tuple[str, ...]  # of two that begin alike, the longer comes first
    ends: tuple[str, ...]
    bridge: str = ""  # leads from the end to the answer
    stops: tuple[str, ...] = ()
    other_tags: tuple[str, ...] = ()
    signs: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        return _tags(*self.starts, *self.ends, self.bridge, *self.stops, *self.other_tags)


def _tags(*texts: str) -> tuple[str, ...]:
    return tuple(_TAG.findall(" ".join(texts)))


def _deepseek(name: str) -> str:
    """Its tags have full-width bars, and low blocks between their words."""
    return f"<\uff5ctool_{name}\uff5c>".replace("_", "\u2581")


CALL_ID, ARGS = "[CALL_ID]", "[ARGS]"
FUNCTION = Layout(
    "<function= NAME > ARGUMENTS </function>", "<parameter= KEY > VALUE </parameter>", padding="\n"
)

# harmony.py puts these around a call. They are lone surrogates, which no decoded text holds.
CALL_START, CALL_END = "\udb00", "\udb01"
HARMONY = ThoughtFormat(
    ("<|channel|>analysis<|message|>",),
    ("<|end|>",),
    bridge="<|start|>assistant<|channel|>final<|message|>",
    stops=("<|call|>", "<|return|>"),
    other_tags=("<|constrain|>",),
    signs=("<|channel|>", "<|message|>"),
)
_THINK = ThoughtFormat(("<think>",), ("</think>",), signs=("think>",))
THOUGHTS = {
    "openai_gptoss": HARMONY,
    "gemma4": ThoughtFormat(
        ("<|channel>thought", "<|channel>"), ("<channel|>",), signs=("<channel|>",)
    ),
    "mistral": ThoughtFormat(("[THINK]",), ("[/THINK]",), signs=("[THINK]",)),
    "granite": ThoughtFormat(
        ("Here is my thought process:", "Here's my thought process:"),
        ("Here is my response:", "Here's my response:"),
        signs=("Here is my thought process:",),
    ),
    **dict.fromkeys(("qwen3", "glm45", "glm47", "minimax_m2", "kimi_k2", "nemotron_v3"), _THINK),
    **dict.fromkeys(("deepseek_r1", "deepseek_v3"), _THINK),
}

_GLM = ToolFormat(
    "<tool_call>",
    "</tool_call>",
    Layout("NAME ARGUMENTS", "<arg_key> KEY </arg_key> <arg_value> VALUE </arg_value>"),
    stops=("<|observation|>",),
    signs=("<tool_call>", "<arg_key>"),
)
_QWEN_XML = ToolFormat("<tool_call>", "</tool_call>", signs=("<tool_call>", "<function="))
_DEEPSEEK = _deepseek("calls_begin"), _deepseek("calls_end")
_BEGIN, _SEPARATOR, _END = map(_deepseek, ("call_begin", "sep", "call_end"))
FORMATS = {
    # harmony.py writes each call in this way, whichever header the model gave it.
    "openai": ToolFormat(CALL_START, layout=Layout("to= NAME ARGUMENTS"), signs=HARMONY.signs),
    "gemma4": ToolFormat(
        "<|tool_call>",
        "<tool_call|>",
        Layout("call: NAME ARGUMENTS", quote='<|"|>'),
        stops=("<|tool_response>",),
        signs=("<|tool_call>",),
    ),
    "minimax_m2": ToolFormat(
        "<minimax:tool_call>",
        "</minimax:tool_call>",
        Layout(
            "<invoke name= NAME > ARGUMENTS </invoke>", "<parameter name= KEY > VALUE </parameter>"
        ),
        signs=("<minimax:tool_call>",),
    ),
    "glm45": _GLM,
    "glm47": _GLM,
    "qwen3_coder": _QWEN_XML,
    "qwen3_xml": _QWEN_XML,
    "granite": ToolFormat(
        "<|tool_call|>", other_opener="<tool_call>", bare=True, signs=("<|tool_call|>",)
    ),
    "hermes": ToolFormat("<tool_call>", "</tool_call>", signs=("<tool_call>",)),
    "mistral": ToolFormat("[TOOL_CALLS]", name_first=True, signs=("[TOOL_CALLS]",)),
    "kimi_k2": ToolFormat(
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        Layout("<|tool_call_begin|> NAME <|tool_call_argument_begin|> ARGUMENTS <|tool_call_end|>"),
        signs=("<|tool_call_argument_begin|>",),
    ),
    "deepseek_v3": ToolFormat(
        *_DEEPSEEK,
        Layout(f"{_BEGIN} function {_SEPARATOR} NAME ```json ARGUMENTS ``` {_END}"),
        signs=(_DEEPSEEK[0], "```json"),
    ),
    "deepseek_v31": ToolFormat(
        *_DEEPSEEK,
        Layout(f"{_BEGIN} NAME {_SEPARATOR} ARGUMENTS {_END}"),
        signs=(_DEEPSEEK[0],),
    ),
    "lfm2": ToolFormat(
        "<|tool_call_start|>", "<|tool_call_end|>", python=True, signs=("<|tool_call_start|>",)
    ),
    "pythonic": ToolFormat(
        "<|python_start|>", "<|python_end|>", bare=True, python=True, signs=("<|python_start|>",)
    ),
    "llama3_json": ToolFormat(
        "<|python_tag|>", bare=True, python=True, signs=("<|start_header_id|>", "ipython")
    ),
}
JSON_LIST = FORMATS["llama3_json"]  # also reads the calls that a grammar forces

# What a model writes around thoughts and calls, within its own turn. Harmony's tags also frame the
# turns of others.
MARKERS = frozenset().union(
    *(each.markers for each in THOUGHTS.values()), *(each.markers for each in FORMATS.values())
) - set(HARMONY.markers)


def recognize(formats: Mapping[str, ToolFormat | ThoughtFormat], template: str) -> str | None:
    """The name of the format that a chat template writes."""
    fitting = (name for name in formats if all(sign in template for sign in formats[name].signs))
    return next(fitting, None)
