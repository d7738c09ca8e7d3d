"""The requests that a benchmark sends."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from octavo.spec.errors import OctavoError, shown
from octavo.spec.files import read_json
from octavo.spec.flags import Flags, flag
from octavo.spec.values import choice, integer, json_object, number, text

_HUMANS = ("human", "user")


class Sample(NamedTuple):
    prompt: list[int]
    output_len: int


def _ratios(value: Any) -> dict[str, float]:
    """One for prompts and answers alike, or JSON with one for each."""
    separate = isinstance(value, dict) or str(value).lstrip().startswith("{")
    given = json_object(value) if separate else {"input": value, "output": value}
    ratios = {key: number(each) for key, each in given.items()}
    if ratios.keys() != {"input", "output"} or not all(0 <= r < 1 for r in ratios.values()):
        raise ValueError(
            'must be at least 0 and below 1, or JSON such as {"input": 0.5, "output": 0}, '
            f"not {shown(value)}"
        )
    return ratios


@dataclass(frozen=True)
class DatasetOptions(Flags):
    dataset_name: str | None = flag(
        None,
        choice(["random", "sharegpt", "prefix_repetition"], random_rerank="random"),
        "random, prefix_repetition or sharegpt (default: sharegpt if there is a path, or random)",
    )
    dataset_path: str | None = flag(None, text, "a JSON file of ShareGPT conversations")
    num_prompts: int = flag(1000, integer(1), "how many requests")
    num_warmups: int = flag(
        0, integer(0, 2**16), "untimed copies of the first request, sent before"
    )
    input_len: int = flag(1024, integer(1), "tokens in a random prompt", "--random-input-len")
    output_len: int | None = flag(
        None,
        integer(1),
        "tokens in each answer (default: 128, or as many as in the conversation)",
        "--random-output-len",
        "--sharegpt-output-len",
        "--prefix-repetition-output-len",
    )
    random_range_ratio: dict[str, float] | None = flag(
        None, _ratios, "random lengths vary by up to this share, both ways; below 1"
    )
    random_prefix_len: int = flag(
        0, integer(0), "shared tokens before each random prompt", "--prefix-len"
    )
    prefix_repetition_prefix_len: int = flag(256, integer(1), "tokens in a shared prefix")
    prefix_repetition_suffix_len: int = flag(256, integer(1), "tokens after it")
    prefix_repetition_num_prefixes: int = flag(10, integer(1), "how many different prefixes")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dataset_name == "sharegpt" and not self.dataset_path:
            raise OctavoError("--dataset-name sharegpt needs --dataset-path.")

    @property
    def random(self) -> bool:
        return not (self.dataset_path and self.dataset_name in (None, "sharegpt"))


def make_samples(
    options: DatasetOptions,
    seed: int,
    vocabulary: Sequence[int],
    encode: Callable[[str], list[int]],
    max_length: int,
) -> list[Sample]:
    """Requests that fit `max_length`. Random prompts are drawn from `vocabulary`."""
    rng = random.Random(seed)
    if options.dataset_path and not options.random:
        return _sharegpt(options, options.dataset_path, rng, encode, max_length)
    shared, own, prefixes = options.random_prefix_len, options.input_len, 1
    ratios = options.random_range_ratio or {}
    if options.dataset_name == "prefix_repetition":
        shared, own = options.prefix_repetition_prefix_len, options.prefix_repetition_suffix_len
        prefixes, ratios = min(options.prefix_repetition_num_prefixes, options.num_prompts), {}
    inputs = _lengths(own, ratios.get("input", 0))
    outputs = _lengths(options.output_len or 128, ratios.get("output", 0))
    if shared + inputs[-1] + outputs[-1] > max_length:
        raise OctavoError(
            f"requests of {shared + inputs[-1]} + {outputs[-1]} tokens exceed the maximum length "
            f"of {max_length}. Ask for shorter prompts or answers, or raise --max-model-len."
        )
    starts = [rng.choices(vocabulary, k=shared) for _ in range(prefixes)]
    length = random.Random(f"lengths {seed}").choice  # apart, so that a seed keeps its tokens
    return [
        Sample(
            starts[index % prefixes] + rng.choices(vocabulary, k=length(inputs)), length(outputs)
        )
        for index in range(options.num_prompts)
    ]


def _lengths(mean: int, ratio: float) -> range:
    return range(max(math.floor(mean * (1 - ratio)), 1), math.ceil(mean * (1 + ratio)) + 1)


def _sharegpt(
    options: DatasetOptions,
    path: str,
    rng: random.Random,
    encode: Callable[[str], list[int]],
    max_length: int,
) -> list[Sample]:
    """First turns, within vLLM's bounds so that figures compare. A short file is repeated."""
    pairs = [pair for entry in read_json(path, list) if (pair := _first_turns(entry))]
    rng.shuffle(pairs)
    samples: list[Sample] = []
    for question, answer in pairs:
        prompt, length = encode(question), options.output_len or len(encode(answer))
        long_enough = len(prompt) >= 4 and (length >= 4 or options.output_len)
        if long_enough and len(prompt) <= 1024 and len(prompt) + length <= min(2048, max_length):
            samples.append(Sample(prompt, length))
        if len(samples) == options.num_prompts:
            break
    if not samples:
        raise OctavoError(
            f'{path} has no usable conversation. Each needs "conversations" with a human turn and '
            'its answer, whose "value" has 4 to 1024 tokens. The two must fit '
            f"{min(2048, max_length)} tokens, also with --output-len."
        )
    return [samples[index % len(samples)] for index in range(options.num_prompts)]


def _first_turns(entry: Any) -> tuple[str, str] | None:
    """The first human turn and the answer to it. Turns that name no speaker alternate."""
    turns = entry.get("conversations") if isinstance(entry, dict) else None
    question = None
    for turn in turns if isinstance(turns, list) else ():
        if not isinstance(turn, dict) or not isinstance(turn.get("value"), str):
            return None
        speaker = str(turn.get("from") or turn.get("role") or "").strip().lower()
        if question is None and speaker in ("", *_HUMANS):
            question = turn["value"]
        elif question is not None and speaker not in ("system", *_HUMANS):
            return question, turn["value"]
    return None
