"""Chooses tokens on the device, and reads the results once they have come to the host."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from triton import cdiv

from octavo.backends.gpu.kernels import sampling
from octavo.backends.gpu.penalties import TokenCounts
from octavo.backends.gpu.runtime import Runtime
from octavo.backends.sizes import power_of_two
from octavo.spec.batch import NO_TOKEN, Batch, LogitsRequest, SamplerOutput, SamplingMetadata
from octavo.spec.weights import Tensor

MOST_TOP = 32  # likeliest tokens that the device finds; for more, the row goes to the host
_GREEDY = SamplingMetadata()
_WIDTH = 4096

Read = Callable[[], list[SamplerOutput]]


class Sampler:
    """`drawn` keeps the tokens of the last step, by logits request."""

    def __init__(
        self, runtime: Runtime, drawn: Tensor, rows: int, vocab: int, seqs: int = 0
    ) -> None:
        self._runtime, self._drawn, self._rows = runtime, drawn, rows
        self._counts = TokenCounts(runtime, max(rows, seqs), vocab)

    def sample(self, batch: Batch, logits: Callable[[slice], Tensor]) -> list[Read]:
        """A few rows at a time, so that scoring a long prompt never holds all its logits."""
        requests, chunks = batch.logits_requests, []
        before = self._drawn.clone() if len(requests) > self._rows else self._drawn
        for start in range(0, len(requests), self._rows):
            span = slice(start, min(start + self._rows, len(requests)))
            some = requests[span]
            metadata = [
                r.target if isinstance(r.target, SamplingMetadata) else _GREEDY for r in some
            ]
            raw = edited = logits(span)
            if any(each.allowed is not None or each.bias or each.penalties for each in metadata):
                edited = raw.clone()
                _allow(self._runtime, edited, metadata)
                _bias(self._runtime, edited, metadata)
                if any(penalties := [each.penalties for each in metadata]):
                    places = dict(batch.carried)
                    carried = {at: places[r.row] for at, r in enumerate(some) if r.row in places}
                    self._counts.penalize(edited, penalties, carried, before)
            chunks.append(_draw(self._runtime, raw, edited, some, metadata, self._drawn[span]))
        return chunks


def _draw(
    runtime: Runtime,
    logits: Tensor,
    edited: Tensor,
    logits_requests: Sequence[LogitsRequest],
    metadata: list[SamplingMetadata],
    drawn: Tensor,
) -> Read:
    """It keeps nothing of the requests' lists."""
    count, vocab = logits.shape
    _, targets, tops = zip(*logits_requests, strict=True)
    *_, temperatures, min_p, top_k, top_p, uniform = zip(*metadata, strict=True)
    known = [sampling.DRAW if isinstance(each, SamplingMetadata) else each for each in targets]
    integers = np.array([known, top_k, [each is not None for each in tops]], np.int32)
    numbers = np.array([temperatures, min_p, top_p, uniform], np.float64)
    hot = numbers[0] > 0
    numbers[0, hot] = np.maximum(1 / (numbers[0, hot] * math.log(2)), 1e-30)
    settings = runtime.upload([integers.T, numbers.T.astype(np.float32)])
    results = runtime.empty(count, 4, dtype=torch.int32)
    width = min(power_of_two(vocab), _WIDTH)
    runtime.launch(
        sampling.sample,
        (count,),
        *(logits, edited, *settings, drawn, results),
        vocab=vocab,
        width=width,
        chunks=power_of_two(cdiv(vocab, width)),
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
