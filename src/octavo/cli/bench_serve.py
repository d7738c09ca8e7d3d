"""`octavo bench serve`"""

import asyncio
import math
import os
import random
import re
import time
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

from octavo.bench import online, pooling, report
from octavo.bench.client import ApiClient
from octavo.bench.datasets import DatasetOptions, Sample, make_samples
from octavo.checkpoint.source import Source
from octavo.cli.parser import Parser
from octavo.console import log
from octavo.engine import acceptance
from octavo.frontend.tokenizer import FILES, Tokenizer
from octavo.spec import vllm_flags
from octavo.spec.errors import OctavoError
from octavo.spec.files import write_json
from octavo.spec.flags import Flags, flag
from octavo.spec.values import (
    boolean,
    choice,
    integer,
    json_object,
    listed,
    number,
    pairs,
    positive,
    text,
)

_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logprobs",
)
_ROUTES = {
    "openai": "/v1/completions",
    "openai-chat": "/v1/chat/completions",
    "openai-embeddings": "/v1/embeddings",
    "openai-embeddings-chat": "/v1/embeddings",
    "vllm-pooling": "/pooling",
    "vllm-rerank": "/v1/rerank",
}


def _headers(value: Any) -> dict[str, str]:
    headers = {name.lower(): each for name, each in pairs("=")(value).items()}
    if not all(re.fullmatch(r"[a-z0-9_-]+=[ -~]*", "=".join(each)) for each in headers.items()):
        raise ValueError("must have names of letters, digits and dashes, and values of ASCII")
    return headers


@dataclass(frozen=True)
class ServeBenchOptions(Flags):
    model: str | None = flag(None, text, "default: the server's first")
    served_model_name: str | None = flag(None, text, "the name to send, if not the model's")
    tokenizer: str | None = flag(None, text, "where the tokenizer is, if not with the model")
    base_url: str | None = flag(None, text, "where the server is; overrides host and port")
    host: str = flag("127.0.0.1", text, "the server's address")
    port: int = flag(8000, integer(1, 65535), "the server's port")
    endpoint: str | None = flag(None, text, "the route (default: the backend's)")
    backend: str = flag(
        "openai",
        choice(_ROUTES, vllm="openai", octavo="openai"),
        f"the kind of request: {', '.join(_ROUTES)}",
    )
    random_batch_size: int = flag(1, integer(1, 2048), "texts in a pooling request")
    no_reranker: bool = flag(False, boolean, "an embedder ranks, so each text has the whole length")
    lora_modules: tuple[str, ...] | None = flag(
        None, listed(text), "the server's adapters, of which each request names one", many=True
    )
    lora_assignment: str = flag("random", choice(["random", "round-robin"]), "or round-robin")
    header: dict[str, str] | None = flag(None, _headers, "NAME=VALUE for each request", many=True)
    ready_check_timeout_sec: int = flag(0, integer(0), "how long to wait for the server to start")
    request_rate: float = flag(math.inf, positive(), "requests a second, at random moments")
    burstiness: float = flag(1.0, positive(), "1 is Poisson; less is burstier, and inf is even")
    max_concurrency: int | None = flag(None, integer(1), "most requests that are open at once")
    ignore_eos: bool = flag(False, boolean, "make every answer as long as asked")
    temperature: float | None = flag(None, number, "default: the server's")
    top_p: float | None = flag(None, number, "default: the server's")
    top_k: int | None = flag(None, integer(-1), "default: the server's")
    min_p: float | None = flag(None, number, "default: the server's")
    presence_penalty: float | None = flag(None, number, "default: the server's")
    frequency_penalty: float | None = flag(None, number, "default: the server's")
    repetition_penalty: float | None = flag(None, number, "default: the server's")
    logprobs: int | None = flag(None, integer(0), "how many to ask for, for each token")
    extra_body: dict[str, Any] | None = flag(None, json_object, "JSON laid over each request")
    seed: int = flag(0, integer(-(2**63), 2**64 - 1), "seeds the prompts and their moments")
    save_result: bool = flag(False, boolean, "save the results as JSON")
    result_dir: str = flag(".", text, "the folder for that")
    result_filename: str | None = flag(None, text, "default: one made of the date and time")
    label: str | None = flag(None, text, "is saved too, and starts that name")
    metadata: dict[str, str] | None = flag(None, pairs("="), "KEY=VALUE to save too", many=True)


def run(prog: str, argv: list[str]) -> None:
    sets = (ServeBenchOptions, DatasetOptions, report.ReportOptions)
    parser = Parser(prog, "Times a running server.", *sets, vllm=vllm_flags.BENCH_SERVE)
    own, dataset, reported = parser.read(argv)
    folder = os.path.expanduser(own.result_dir)
    if own.save_result:
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise OctavoError(f"cannot make {folder}: {error.strerror}.") from None
    path = "/" + (own.endpoint or _ROUTES[own.backend]).strip("/")
    model, seconds, timings, drafts = asyncio.run(_measure(own, dataset, path))
    results = report.summarize(reported, seconds, timings, pooling.is_route(path)) | drafts
    if drafts and dataset.random:
        log.warning(
            "The server speculates, and answers to random prompts loop, which flatters it. Serve "
            "with --speculative-config none, or pass --dataset-path with real conversations."
        )
    print(*report.lines(results), sep="\n")
    if own.save_result:
        settings = {"model_id": model, "num_prompts": len(timings), "label": own.label}
        settings |= {"max_concurrency": own.max_concurrency}
        for key in ("request_rate", "burstiness"):  # JSON has no infinity
            settings[key] = "inf" if math.isinf(value := getattr(own, key)) else value
        results = settings | (own.metadata or {}) | results
        start = (own.label or "serve").replace(os.sep, "-")
        name = own.result_filename or start + time.strftime("-%Y%m%d-%H%M%S.json")
        write_json(os.path.join(folder, name), results)
        log.info("Saved %s", os.path.join(folder, name))


async def _measure(
    own: ServeBenchOptions, dataset: DatasetOptions, path: str
) -> tuple[str, float, list[online.Timing], dict[str, Any]]:
    host = f"[{own.host}]" if ":" in own.host else own.host
    url = own.base_url or f"http://{host}:{own.port}"
    async with aclosing(ApiClient(url, headers=own.header)) as remote:
        cards = await remote.models(own.ready_check_timeout_sec)
        name = own.served_model_name or own.model
        card = next((each for each in cards if name in (each["id"], each.get("root"))), None)
        if name and not card:
            raise OctavoError(
                f"the server has no model {name!r}. Pass --served-model-name {cards[0]['id']!r}."
            )
        card = card or cards[0]
        for name in set(own.lora_modules or ()) - {each["id"] for each in cards}:
            raise OctavoError(f"the server has no adapter {name!r}. Serve it with --lora-modules.")
        bodies = _bodies(own, dataset, card, path)
        send = partial(
            online.time_requests,
            remote,
            path,
            concurrency=own.max_concurrency,
            pooling=pooling.is_route(path),
        )
        if count := dataset.num_warmups:
            await send(bodies[:1] * count, [0.0] * count)
        delays = online.moments(len(bodies), own.request_rate, own.burstiness, own.seed)
        before = await remote.acceptance()
        seconds, timings = await send(bodies, delays)
        drafts = acceptance.figures(acceptance.since(before, await remote.acceptance()))
    if errors := [timing.error for timing in timings if timing.error]:
        if len(errors) == len(timings):
            raise OctavoError(f"every request failed; {errors[0]}")
        log.warning("%d requests failed; the first: %s", len(errors), errors[0])
    return card["id"], seconds, timings, drafts


def _bodies(
    own: ServeBenchOptions, dataset: DatasetOptions, card: dict[str, Any], path: str
) -> list[dict[str, Any]]:
    model = own.model if own.model and own.model != card["id"] else card.get("root") or card["id"]
    source = Source(own.tokenizer or model)
    tokenizer = Tokenizer(source.name, source.find_all(FILES))
    vocabulary = [token for token in range(tokenizer.size) if token not in tokenizer.special]
    pools = pooling.is_route(path)  # then the server cuts what is too long
    max_length = (not pools and card.get("max_model_len")) or 2**31
    samples = make_samples(dataset, own.seed, vocabulary, tokenizer.encode, max_length)
    prompts = [sample.prompt for sample in samples]
    if path.endswith("/rerank"):
        bodies = pooling.rankings(prompts, tokenizer, own.random_batch_size, not own.no_reranker)
    elif pools:
        bodies = pooling.inputs(prompts, tokenizer, own.random_batch_size, "chat" in own.backend)
    else:
        bodies = _generations(own, samples, tokenizer, chat=path.endswith("/chat/completions"))
    names, rng = own.lora_modules or (card["id"],), random.Random(own.seed)
    at_random = own.lora_assignment == "random"
    return [
        {"model": rng.choice(names) if at_random else names[index % len(names)]}
        | body
        | (own.extra_body or {})
        for index, body in enumerate(bodies)
    ]


def _generations(
    own: ServeBenchOptions, samples: list[Sample], tokenizer: Tokenizer, chat: bool
) -> list[dict[str, Any]]:
    """The samples of `bench throughput`. Completions get ids, so that their lengths are exact."""
    common: dict[str, Any] = {"ignore_eos": True} if own.ignore_eos else {}
    common |= {name: value for name in _SAMPLING if (value := getattr(own, name)) is not None}
    if chat and own.logprobs is not None:
        common |= {"logprobs": True, "top_logprobs": own.logprobs}

    def prompt(tokens: list[int]) -> dict[str, Any]:
        if chat:
            return {"messages": [{"role": "user", "content": tokenizer.decode(tokens)}]}
        return {"prompt": tokens}

    return [common | prompt(tokens) | {"max_tokens": length} for tokens, length in samples]
