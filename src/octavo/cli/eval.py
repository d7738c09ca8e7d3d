"""`octavo eval`"""

import json
from dataclasses import asdict, dataclass
from typing import Any

from octavo.accuracy import evaluation, plot, texts
from octavo.accuracy.scoring import WINDOW, Subject
from octavo.cli.parser import Parser
from octavo.spec import values
from octavo.spec.flags import Flags, flag
from octavo.spec.formats import parse_cache_dtype
from octavo.spec.options import EngineOptions

_TOKENS = 4096


def _formats(value: Any) -> tuple[str, ...]:
    words = map(str, value if isinstance(value, list | tuple) else [value])
    names = (name for word in words for name in ([word] if "=" in word else word.split(",")))
    return tuple(parse_cache_dtype(name) for name in names if name.strip())


@dataclass(frozen=True)
class EvalOptions(Flags):
    text: str | None = flag(None, values.text, "a file of plain text or JSONL (default: built in)")
    max_tokens: int | None = flag(
        None,
        values.integer(2),
        f"most tokens of the text to use (default: {_TOKENS}), in windows of --max-model-len "
        f"(default: {WINDOW})",
    )
    json: bool = flag(False, values.boolean, "print one JSON object")
    plot: str | None = flag(None, plot.plot_file, "draw the error by layer and position in a file")


@dataclass(frozen=True)
class ComparedOptions(EngineOptions):
    kv_cache_dtype: Any = flag(
        None,
        _formats,
        f"the formats to compare (default: {' '.join(evaluation.USUAL)})",
        "--formats",
        many=True,
    )


def run(prog: str, argv: list[str]) -> None:
    purpose = "Measures what cache formats, and --quantization, cost a model in accuracy."
    own, compared = Parser(prog, purpose, EvalOptions, ComparedOptions).read(argv)
    fields = asdict(compared)
    names, skipped = fields.pop("kv_cache_dtype"), fields.pop("kv_cache_dtype_skip_layers")
    options = EngineOptions(**fields)
    tokens = own.max_tokens or max(_TOKENS, options.max_model_len or 0)
    subject = Subject(options, own.text or str(texts.EVALUATION), tokens)
    result = evaluation.evaluate(subject, names or evaluation.USUAL, skipped)
    text = own.text or "the built-in text"
    print(json.dumps(result, indent=2) if own.json else evaluation.render(result, text))
    if own.plot:
        plot.draw(result, own.plot)
