"""`octavo bench serve`"""

import asyncio
import math
import os
import time
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from octavo.bench import online
from octavo.bench.client import ApiClient
from octavo.bench.datasets import DatasetOptions, make_samples
from octavo.checkpoint.source import Source
from octavo.cli.parser import Parser
from octavo.console import log
from octavo.frontend.tokenizer import FILES, Tokenizer
from octavo.spec.errors import OctavoError
from octavo.spec.files import write_json
from octavo.spec.flags import Flags, flag
from octavo.spec.values import boolean, choice, integer, number, positive, text

_LINES = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "request_throughput": "Request throughput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "total_token_throughput": "Total token throughput (tok/s)",
} | {
    f"{statistic}_{name}_ms": f"{statistic.title()} {name.upper()} (ms)"
    for name in ("ttft", "tpot", "itl")
    for statistic in ("mean", "median", "p99")
}


@dataclass(frozen=True)
class ServeBenchOptions(Flags):
    model: str | None = flag(None, text, "default: the server's first")
    served_model_name: str | None = flag(None, text, "the name to send, if not the model's")
    tokenizer: str | None = flag(None, text, "where the tokenizer is, if not with the model")
    base_url: str | None = flag(None, text, "where the server is; overrides host and port")
    host: str = flag("127.0.0.1", text, "the server's address")
    port: int = flag(8000, integer(1, 65535), "the server's port")
    endpoint: str | None = flag(None, text, "/v1/completions (default) or /v1/chat/completions")
    backend: str = flag(
        "openai",
        choice(["openai", "openai-chat"], vllm="openai", octavo="openai"),
        "openai-chat makes the chat endpoint the default",
    )
    request_rate: float = flag(math.inf, positive(), "requests a second, at random moments")
    max_concurrency: int | None = flag(None, integer(1), "most requests that are open at once")
    ignore_eos: bool = flag(False, boolean, "make every answer as long as asked")
    temperature: float | None = flag(None, number, "default: the server's")
    seed: int = flag(0, integer(-(2**63), 2**64 - 1), "seeds the prompts and their moments")
    save_result: bool = flag(False, boolean, "save the results as JSON")
    result_dir: str = flag(".", text, "the folder for that")
    result_filename: str | None = flag(None, text, "default: one made of the date and time")
    trust_remote_code: bool | None = flag(None, boolean, "", inert=True)


def run(prog: str, argv: list[str]) -> None:
    parser = Parser(prog, "Times a running server.", ServeBenchOptions, DatasetOptions)
    own, dataset = parser.read(argv)
    folder = os.path.expanduser(own.result_dir)
    if own.save_result:
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise OctavoError(f"cannot make {folder}: {error.strerror}.") from None
    results = asyncio.run(_measure(own, dataset))
    for key, label in _LINES.items():
        digits = 0 if isinstance(results[key], int) else 2
        print(f"{label + ':':36}{results[key]:>12.{digits}f}")
    if own.save_result:
        name = own.result_filename or time.strftime("serve-%Y%m%d-%H%M%S.json")
        write_json(os.path.join(folder, name), results)
        log.info("Saved %s", os.path.join(folder, name))


async def _measure(own: ServeBenchOptions, dataset: DatasetOptions) -> dict[str, Any]:
    host = f"[{own.host}]" if ":" in own.host else own.host
    default = "/v1/chat/completions" if own.backend == "openai-chat" else "/v1/completions"
    path = "/" + (own.endpoint or default).strip("/")
    async with aclosing(ApiClient(own.base_url or f"http://{host}:{own.port}")) as remote:
        cards, name = await remote.models(), own.served_model_name or own.model
        card = next((each for each in cards if name in (each["id"], each.get("root"))), None)
        if name and not card:
            raise OctavoError(
                f"the server has no model {name!r}. Pass --served-model-name {cards[0]['id']!r}."
            )
        card = card or cards[0]
        bodies = _bodies(own, dataset, card, chat=path.endswith("/chat/completions"))
        seconds, timings = await online.time_requests(
            remote, path, bodies, own.request_rate, own.max_concurrency, own.seed
        )
    if errors := [timing.error for timing in timings if timing.error]:
        if len(errors) == len(timings):
            raise OctavoError(f"every request failed; {errors[0]}")
        log.warning("%d requests failed; the first: %s", len(errors), errors[0])
    return {"model_id": card["id"], "num_prompts": len(bodies)} | online.summarize(seconds, timings)


def _bodies(
    own: ServeBenchOptions, dataset: DatasetOptions, card: dict[str, Any], chat: bool
) -> list[dict[str, Any]]:
    """The samples of `bench throughput`. Completions get ids, so that their lengths are exact."""
    model = own.model if own.model and own.model != card["id"] else card.get("root") or card["id"]
    source = Source(own.tokenizer or model)
    tokenizer = Tokenizer(source.name, source.find_all(FILES))
    vocabulary = [token for token in range(len(tokenizer.hf)) if token not in tokenizer.special]
    max_length = card.get("max_model_len") or 2**31
    common: dict[str, Any] = {"model": card["id"]}
    common |= {"ignore_eos": True} if own.ignore_eos else {}
    common |= {} if own.temperature is None else {"temperature": own.temperature}

    def prompt(tokens: list[int]) -> dict[str, Any]:
        if chat:
            return {"messages": [{"role": "user", "content": tokenizer.decode(tokens)}]}
        return {"prompt": tokens}

    samples = make_samples(dataset, own.seed, vocabulary, tokenizer.encode, max_length)
    return [common | prompt(tokens) | {"max_tokens": length} for tokens, length in samples]
