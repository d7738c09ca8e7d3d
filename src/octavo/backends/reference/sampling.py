"""Sampling by sorting, in float64."""

from collections import Counter

import numpy as np

from octavo.spec.batch import NO_TOKEN, LogitsRequest, SamplerOutput, SamplingMetadata


def sample(logits: np.ndarray, wanted: LogitsRequest) -> SamplerOutput:
    if not np.isfinite(logits).all():
        return SamplerOutput(NO_TOKEN, 0.0, 0, [])
    logits = logits.astype(np.float64)
    token = (
        wanted.target
        if isinstance(wanted.target, int)
        else _sample_token(logits.copy(), wanted.target)
    )
    if wanted.logprobs is None or token == NO_TOKEN:
        return SamplerOutput(token, 0.0, 0, [])
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    order = np.argsort(-logits, kind="stable")[: wanted.logprobs]
    rank = 1 + int((logits > logits[token]).sum() + (logits[:token] == logits[token]).sum())
    return SamplerOutput(
        token, float(logprobs[token]), rank, [(int(t), float(logprobs[t])) for t in order]
    )


def _sample_token(logits: np.ndarray, metadata: SamplingMetadata) -> int:
    if metadata.allowed is not None:
        allowed = np.unpackbits(np.frombuffer(metadata.allowed, np.uint8), bitorder="little")
        logits[allowed[: len(logits)] == 0] = -np.inf
    for token, bias in metadata.bias:
        logits[token] += bias
    if metadata.penalties is not None:
        repetition, presence, frequency, tokens, prompt_length, _ = metadata.penalties
        for token in set(tokens):
            logits[token] *= 1 / repetition if logits[token] > 0 else repetition
        for token, count in Counter(tokens[prompt_length:]).items():
            logits[token] -= presence + frequency * count
    if logits.max() == -np.inf:
        return NO_TOKEN
    if metadata.temperature == 0:
        return int(logits.argmax())

    weights = np.exp((logits - logits.max()) / metadata.temperature)
    weights[weights < metadata.min_p] = 0
    if metadata.top_k:
        weights[weights < np.sort(weights)[-metadata.top_k]] = 0
    if metadata.top_p < 1:
        descending = np.sort(weights)[::-1]
        mass = descending.cumsum()
        weights[weights < descending[np.searchsorted(mass, metadata.top_p * mass[-1])]] = 0
    mass = weights.cumsum()
    return int(np.searchsorted(mass, metadata.uniform * mass[-1], side="right"))
