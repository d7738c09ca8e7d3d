"""Chooses tokens on the device, and reads the results once they have come to the host."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from triton import cdiv

from octavo.backends.gpu import layout
from octavo.backends.gpu.kernels import sampling
from octavo.backends.gpu.runtime import Runtime
from octavo.spec.batch import NO_TOKEN, LogitsRequest, SamplerOutput, SamplingMetadata
from octavo.spec.weights import Tensor

MOST_TOP = 32  # likeliest tokens that the device finds; for more, the row goes to the host
_GREEDY = SamplingMetadata()
_WIDTH = 4096


def sample(
    runtime: Runtime, logits: Tensor, logits_requests: Sequence[LogitsRequest], drawn: Tensor
) -> Callable[[], list[SamplerOutput]]:
    """Also leaves the tokens in `drawn`. It keeps nothing of the requests' lists."""
    count, vocab = logits.shape
    metadata = [
        each.target if isinstance(each.target, SamplingMetadata) else _GREEDY
        for each in logits_requests
    ]
    tops = [each.logprobs for each in logits_requests]
    integers = [
        (sampling.DRAW if wanted.target is each else wanted.target, each.top_k, top is not None)
        for wanted, each, top in zip(logits_requests, metadata, tops, strict=True)
    ]
    numbers = [(_sharpness(d.temperature), d.min_p, d.top_p, d.uniform) for d in metadata]
    settings = runtime.upload([np.array(integers, np.int32), np.array(numbers, np.float32)])
    results = runtime.empty(count, 4, dtype=torch.int32)
    width = min(layout.power_of_two(vocab), _WIDTH)
    runtime.launch(
        sampling.sample,
        (count,),
        *(logits, _edited(runtime, logits, metadata), *settings, drawn, results),
        vocab=vocab,
        width=width,
        chunks=layout.power_of_two(cdiv(vocab, width)),
        num_warps=max(width // 256, 4),
    )
    most = max((each for each in tops if each and each <= MOST_TOP), default=0)
    likeliest = torch.topk(logits, min(most, vocab)) if most else ()
    whole = {row: logits[row] for row, each in enumerate(tops) if each and each > MOST_TOP}
    wait = runtime.download([results, *whole.values(), *likeliest])
    places = {row: 1 + index for index, row in enumerate(whole)}

    def read() -> list[SamplerOutput]:
        arrays = wait()
        sampled = []
        for row, (token, rank) in enumerate(arrays[0][:, :2].tolist()):
            if (top := tops[row]) is None or token == NO_TOKEN:
                sampled.append(SamplerOutput(token, 0.0, 0, []))
                continue
            own, highest = arrays[0][row, 2:].view(np.float32)
            best = []
            if top:
                values = arrays[places[row]] if row in places else arrays[-2][row]
                ids = np.arange(vocab) if row in places else arrays[-1][row]
                order = np.lexsort((ids, -values))[:top]
                logprobs = values[order] - values[order[0]] + highest
                best = list(zip(ids[order].tolist(), logprobs.tolist(), strict=True))
            sampled.append(SamplerOutput(token, float(own), rank, best))
        return sampled

    return read


def _sharpness(temperature: float) -> float:
    return temperature and max(1 / (temperature * math.log(2)), 1e-30)


def _edited(runtime: Runtime, logits: Tensor, metadata: list[SamplingMetadata]) -> Tensor:
    if not any(each.allowed is not None or each.bias or each.penalties for each in metadata):
        return logits
    logits = logits.clone()
    for edit in (_allow, _bias, _penalize):
        edit(runtime, logits, metadata)
    return logits


def _allow(runtime: Runtime, logits: Tensor, metadata: list[SamplingMetadata]) -> None:
    if all(each.allowed is None for each in metadata):
        return
    count, vocab = logits.shape
    banned = np.zeros((count, cdiv(vocab, 8), 1), np.uint8)
    for row, each in enumerate(metadata):
        if each.allowed is not None:
            banned[row, :, 0] = ~np.frombuffer(each.allowed, np.uint8, banned.shape[1])
    packed, bits = runtime.upload([banned, 1 << np.arange(8, dtype=np.uint8)])
    logits.masked_fill_((packed & bits).view(count, -1)[:, :vocab] != 0, -math.inf)


def _bias(runtime: Runtime, logits: Tensor, metadata: list[SamplingMetadata]) -> None:
    vocab = logits.shape[1]
    pairs = [(row * vocab + t, bias) for row, each in enumerate(metadata) for t, bias in each.bias]
    if pairs:
        places, biases = zip(*pairs, strict=True)
        arrays = np.array(places, np.int64), np.array(biases, np.float32)
        logits.view(-1).index_add_(0, *runtime.upload(arrays))


def _penalize(runtime: Runtime, logits: Tensor, metadata: list[SamplingMetadata]) -> None:
    """A token that is listed twice has the same value written twice, so nothing needs sorting."""
    found = [(row, each.penalties) for row, each in enumerate(metadata) if each.penalties]
    flat, vocab = logits.view(-1), logits.shape[1]

    def listed(rows: list[tuple[int, list[int], float, float]]) -> list[Tensor]:
        places = np.concatenate([np.array(tokens, np.int64) + r * vocab for r, tokens, *_ in rows])
        amounts = np.array([each[2:] for each in rows], np.float32)
        return runtime.upload([places, amounts.repeat([len(each[1]) for each in rows], axis=0)])

    if rows := [
        (r, p.tokens, 1 / p.repetition, p.repetition) for r, p in found if p.repetition != 1
    ]:
        places, factors = listed(rows)
        x = flat.index_select(0, places)
        flat.scatter_(0, places, torch.where(x > 0, x * factors[:, 0], x * factors[:, 1]))
    answers = ((r, p.tokens[p.prompt_length :], p.presence, p.frequency) for r, p in found)
    if rows := [each for each in answers if each[1] and any(each[2:])]:
        places, amounts = listed(rows)
        flat.scatter_(0, places, flat.index_select(0, places) - amounts[:, 0])
        flat.index_add_(0, places, -amounts[:, 1])
