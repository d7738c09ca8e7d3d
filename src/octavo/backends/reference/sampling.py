"""Sampling by sorting, in float64."""

from collections import Counter

import numpy as np

from octavo.spec.batch import NO_TOKEN, Draw, Pick, Picked


def pick(logits: np.ndarray, wanted: Pick) -> Picked:
    if not np.isfinite(logits).all():
        return Picked(NO_TOKEN, 0.0, 0, [])
    logits = logits.astype(np.float64)
    token = wanted.target if isinstance(wanted.target, int) else _draw(logits.copy(), wanted.target)
    if wanted.logprobs is None or token == NO_TOKEN:
        return Picked(token, 0.0, 0, [])
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    order = np.argsort(-logits, kind="stable")[: wanted.logprobs]
    rank = 1 + int((logits > logits[token]).sum() + (logits[:token] == logits[token]).sum())
    return Picked(
        token, float(logprobs[token]), rank, [(int(t), float(logprobs[t])) for t in order]
    )


def _draw(logits: np.ndarray, draw: Draw) -> int:
    if draw.allowed is not None:
        allowed = np.unpackbits(np.frombuffer(draw.allowed, np.uint8), bitorder="little")
        logits[allowed[: len(logits)] == 0] = -np.inf
    for token, bias in draw.bias:
        logits[token] += bias
    if draw.penalties is not None:
        repetition, presence, frequency, tokens, prompt_length = draw.penalties
        for token in set(tokens):
            logits[token] *= 1 / repetition if logits[token] > 0 else repetition
        for token, count in Counter(tokens[prompt_length:]).items():
            logits[token] -= presence + frequency * count
    if logits.max() == -np.inf:
        return NO_TOKEN
    if draw.temperature == 0:
        return int(logits.argmax())

    weights = np.exp((logits - logits.max()) / draw.temperature)
    weights[weights < draw.min_p] = 0
    if draw.top_k:
        weights[weights < np.sort(weights)[-draw.top_k]] = 0
    if draw.top_p < 1:
        descending = np.sort(weights)[::-1]
        mass = descending.cumsum()
        weights[weights < descending[np.searchsorted(mass, draw.top_p * mass[-1])]] = 0
    mass = weights.cumsum()
    return int(np.searchsorted(mass, draw.uniform * mass[-1], side="right"))
