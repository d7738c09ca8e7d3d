"""Settles which parsers a server uses, once its chat template is known."""

from collections.abc import Mapping
from dataclasses import replace

from octavo.console import log
from octavo.frontend.formats import FORMATS, THOUGHTS, ThoughtFormat, ToolFormat, recognize
from octavo.frontend.frontend import Frontend
from octavo.server.core.options import ApiOptions
from octavo.spec.errors import OctavoError

_HARMONY = "openai_gptoss"


def settle_parsers(options: ApiOptions, frontend: Frontend) -> ApiOptions:
    """The options without `auto`. The tokens that end these formats' turns become end tokens."""
    tokenizer = frontend.tokenizer
    template = tokenizer.templates() if tokenizer else ""
    calls = _chosen("--tool-call-parser", options.tool_call_parser, FORMATS, template)
    thoughts = _chosen("--reasoning-parser", options.reasoning_parser, THOUGHTS, template)
    # Without its parser, the channels of gpt-oss would run together.
    if not thoughts and (calls == "openai" or recognize(THOUGHTS, template) == _HARMONY):
        log.info("The model writes Harmony's channels: using --reasoning-parser %s.", _HARMONY)
        thoughts = _HARMONY
    if calls and (calls == "openai") != (thoughts == _HARMONY):
        raise OctavoError(
            f"--tool-call-parser {calls} cannot go with --reasoning-parser {thoughts}. For "
            f"gpt-oss, pass openai and {_HARMONY}; for another model, neither."
        )
    if tokenizer:
        stops = (FORMATS[calls].stops if calls else ()) + (
            THOUGHTS[thoughts].stops if thoughts else ()
        )
        frontend.input_processor.add_eos(map(tokenizer.added_token, stops))
    return replace(
        options,
        tool_call_parser=calls,
        reasoning_parser=thoughts,
        enable_auto_tool_choice=options.enable_auto_tool_choice and bool(calls),
    )


def _chosen(
    flag: str, given: str | None, formats: Mapping[str, ToolFormat | ThoughtFormat], template: str
) -> str | None:
    if given != "auto":
        return given
    if name := recognize(formats, template):
        log.info("%s auto chose %s, by the chat template.", flag, name)
    else:
        log.warning(
            "%s auto found no format in the chat template, and parses nothing. If the model has "
            "one, pass its name: %s.",
            flag,
            ", ".join(sorted(formats)),
        )
    return name
