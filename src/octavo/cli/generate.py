"""`octavo generate`"""

from contextlib import closing
from dataclasses import asdict, dataclass

from octavo.cli.parser import Parser
from octavo.engine.offline import OfflineEngine
from octavo.frontend.output_processor import OutputProcessor
from octavo.spec.flags import Flags, flag
from octavo.spec.options import EngineOptions
from octavo.spec.sampling import SamplingParams
from octavo.spec.values import anything, boolean, integer, number

_MAX_TOKENS = 256


@dataclass(frozen=True)
class GenerateOptions(Flags):
    chat: bool = flag(False, boolean, "send each prompt as a user's message")
    max_tokens: int | None = flag(
        None, integer(1), f"most tokens to write (default: {_MAX_TOKENS})"
    )
    temperature: float | None = flag(None, number, "0 always takes the likeliest token")
    top_p: float | None = flag(None, number, "sample from this much of the probability")
    top_k: int | None = flag(None, integer(-1), "sample from this many tokens")
    min_p: float | None = flag(None, number, "drop tokens below this share of the likeliest")
    repetition_penalty: float | None = flag(None, number, "above 1 discourages repeats")
    stop: list[str] | None = flag(None, anything, "strings that end the text", many=True)
    ignore_eos: bool = flag(False, boolean, "go on past the end token")


def run(prog: str, argv: list[str]) -> None:
    parser = Parser(
        prog, "Completes each prompt.", GenerateOptions, EngineOptions, words="PROMPT [PROMPT ...]"
    )
    own, options = parser.read(argv)
    if not parser.words:
        parser.error("no prompt was given")
    given = {k: value for k, value in asdict(own).items() if value is not None and k != "chat"}
    SamplingParams(**given)  # refuses a bad value before the model loads

    offline_engine = OfflineEngine(options)
    offline_engine.frontend.check_command()
    settings = offline_engine.frontend.defaults | given
    settings.setdefault("max_tokens", _MAX_TOKENS)
    params = SamplingParams(**settings)
    prompts = parser.words
    if own.chat:
        tokenizer = offline_engine.frontend.input_processor.tokenizer("--chat")
        prompts = [
            tokenizer.render_chat([{"role": "user", "content": each}], add_generation_prompt=True)
            for each in prompts
        ]
    processors = [offline_engine.accept(each, params, templated=own.chat) for each in prompts]
    offline_engine.start()
    _stream(offline_engine, processors)


def _stream(offline_engine: OfflineEngine, processors: list[OutputProcessor]) -> None:
    """All requests run together, and are shown one after the other."""
    with closing(offline_engine.run(processors)) as growing:
        for processor in processors:
            choice, shown = processor.output.outputs[0], 0
            while not choice.finished():
                next(growing)
                print(choice.text[shown:], end="", flush=True)
                shown = len(choice.text)
            print(
                choice.text[shown:], end="\n" if processor is processors[-1] else "\n\n", flush=True
            )
        next(growing, None)  # to its end, or the engine would drop what is still to be saved
