"""The requests that a benchmark sends."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from octavo.spec.errors import OctavoError
from octavo.spec.files import read_json
from octavo.spec.flags import Flags, flag
from octavo.spec.values import choice, integer, text

_HUMANS = ("human", "user")


class Sample(NamedTuple):
    prompt: list[int]
    output_len: int


@dataclass(frozen=True)
class DatasetOptions(Flags):
    dataset_name: str | None = flag(
        None,
        choice(["random", "sharegpt", "prefix_repetition"]),
        "random, prefix_repetition or sharegpt (default: sharegpt if there is a path, or random)",
    )
    dataset_path: str | None = flag(None, text, "a JSON file of ShareGPT conversations")
    num_prompts: int = flag(1000, integer(1), "how many requests")
    input_len: int = flag(1024, integer(1), "tokens in a random prompt", "--random-input-len")
    output_len: int | None = flag(
        None,
        integer(1),
        "tokens in each answer (default: 128, or as many as in the conversation)",
        "--random-output-len",
        "--sharegpt-output-len",
        "--prefix-repetition-output-len",
    )
    prefix_repetition_prefix_len: int = flag(256, integer(1), "tokens in a shared prefix")
    prefix_repetition_suffix_len: int = flag(256, integer(1), "tokens after it")
    prefix_repetition_num_prefixes: int = flag(10, integer(1), "how many different prefixes")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dataset_name == "sharegpt" and not self.dataset_path:
            raise OctavoError("--dataset-name sharegpt needs --dataset-path.")


def make_samples(
    options: DatasetOptions,
    seed: int,
    vocabulary: Sequence[int],
    encode: Callable[[str], list[int]],
    max_length: int,
) -> list[Sample]:
    """Requests that fit `max_length`. Random prompts are drawn from `vocabulary`."""
    rng = random.Random(seed)
    if options.dataset_path and options.dataset_name in (None, "sharegpt"):
        return _sharegpt(options, options.dataset_path, rng, encode, max_length)
    shared, own, prefixes = 0, options.input_len, 1
    if options.dataset_name == "prefix_repetition":
        shared, own = options.prefix_repetition_prefix_len, options.prefix_repetition_suffix_len
        prefixes = min(options.prefix_repetition_num_prefixes, options.num_prompts)
    output_len = options.output_len or 128
    if shared + own + output_len > max_length:
        raise OctavoError(
            f"requests of {shared + own} + {output_len} tokens exceed the maximum length of "
            f"{max_length}. Lower --input-len or --output-len, or raise --max-model-len."
        )
    starts = [rng.choices(vocabulary, k=shared) for _ in range(prefixes)]
    return [
        Sample(starts[index % prefixes] + rng.choices(vocabulary, k=own), output_len)
        for index in range(options.num_prompts)
    ]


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
            'its answer, whose "value" has 4 to 1024 tokens.'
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
