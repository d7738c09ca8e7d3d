"""Finds the command, and turns its failures into exit statuses."""

import importlib
import os
import sys
from collections.abc import Sequence

from octavo import __version__
from octavo.console import fill_closed_streams
from octavo.spec.errors import OctavoError, shown, suggest

# A command's module has its name, with underscores.
_COMMANDS = {
    "generate": "complete prompts, streaming the text",
    "serve": "run an OpenAI-compatible server",
    "chat": "talk to a running server",
    "run-batch": "answer a file in OpenAI's batch format",
    "plan": "show whether a model fits a device, and how",
    "eval": "measure what each cache format costs a model in accuracy",
    "calibrate": "choose the best cache formats for a number of bits",
    "devices": "list the devices that can be planned for",
    "collect-env": "print what a bug report needs",
    "bench throughput": "measure tokens a second on many requests",
    "bench latency": "measure the time that one batch takes",
    "bench serve": "measure a running server",
}
_MISSING = (["bench", "startup"], ["bench", "sweep"], ["bench", "mm-processor"])


def main(argv: Sequence[str] | None = None) -> int:
    fill_closed_streams()
    try:
        _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except OctavoError as error:
        print(f"octavo: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\noctavo: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as after `| head`; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _dispatch(argv: list[str]) -> None:
    for command in _COMMANDS:
        words = command.split()
        if argv[: len(words)] == words:
            module = importlib.import_module("octavo.cli." + "_".join(words).replace("-", "_"))
            module.run(f"octavo {command}", argv[len(words) :])
            return
    if argv[:1] in (["--version"], ["-v"]):
        print(__version__)
    elif argv in ([], ["bench"]) or argv[-1] in ("--help", "-h"):
        print("usage: octavo COMMAND [--help] ...\n       octavo --version\n\ncommands:")
        print("\n".join(f"  {command:18}{purpose}" for command, purpose in _COMMANDS.items()))
    elif argv[:2] in _MISSING:
        raise OctavoError(
            f"Octavo does not have vLLM's `{' '.join(argv[:2])}`. "
            "Use bench throughput, bench latency or bench serve."
        )
    else:
        given = " ".join(argv[: 2 if argv[0] == "bench" else 1])
        raise OctavoError(f"unknown command {shown(given)}; {suggest(given, _COMMANDS)}")
