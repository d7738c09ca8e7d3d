"""`octavo chat`"""

import asyncio
import contextlib
import importlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from octavo.bench.client import ApiClient
from octavo.cli.parser import Parser
from octavo.spec.errors import RequestError
from octavo.spec.flags import Flags, flag
from octavo.spec.values import integer, number, text

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class ChatOptions(Flags):
    url: str = flag("http://127.0.0.1:8000/v1", text, "where the server is")
    model_name: str | None = flag(None, text, "default: the server's first", "--model")
    api_key: str | None = flag(None, text, "default: $OPENAI_API_KEY")
    system_prompt: str | None = flag(None, text, "the conversation's first message")
    quick: str | None = flag(None, text, "send this one message, and exit", "-q")
    temperature: float | None = flag(None, number, "0 always takes the likeliest token")
    max_tokens: int | None = flag(None, integer(1), "most tokens in an answer")


def run(prog: str, argv: list[str]) -> None:
    (options,) = Parser(prog, "Talks to a running server.", ChatOptions).read(argv)
    model = asyncio.run(_find_model(options))
    history = (
        [{"role": "system", "content": options.system_prompt}] if options.system_prompt else []
    )
    for question in [options.quick] if options.quick else _questions(model):
        asked = [*history, {"role": "user", "content": question}]
        try:
            answer = asyncio.run(_ask(options, model, asked))
            history = [*asked, {"role": "assistant", "content": answer}]
        except (RequestError, KeyboardInterrupt) as error:
            if options.quick or not sys.stdin.isatty():
                raise
            print(f"\n{error}", file=sys.stderr)  # the turn is dropped, and the talk goes on


def _questions(model: str) -> Iterator[str]:
    prompt = "> " if sys.stdin.isatty() else ""
    if prompt:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` editing and history
        print(f"Talking to {model}. Ctrl-C stops an answer, and Ctrl-D leaves.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            if question := input(prompt).strip():
                yield question


async def _find_model(options: ChatOptions) -> str:
    async with contextlib.aclosing(ApiClient(options.url, options.api_key)) as remote:
        cards = await remote.models()
        return options.model_name or cards[0]["id"]


async def _ask(options: ChatOptions, model: str, messages: Messages) -> str:
    given = {"temperature": options.temperature, "max_tokens": options.max_tokens}
    body = {"model": model, "messages": messages} | {
        k: v for k, v in given.items() if v is not None
    }
    answer = thought = ""
    async with contextlib.aclosing(ApiClient(options.url, options.api_key)) as remote:
        async for chunk in remote.stream("/v1/chat/completions", body):
            for choice in chunk["choices"]:
                if piece := choice["delta"].get("reasoning"):
                    thought += piece
                    print(piece, end="", file=sys.stderr, flush=True)
                if piece := choice["delta"].get("content"):
                    if thought and not answer:
                        print("\n", file=sys.stderr)
                    answer += piece
                    print(piece, end="", flush=True)
    print(flush=True)
    return answer
