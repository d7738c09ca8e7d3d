"""Real text of mixed lengths: that of `octavo eval`, cut as a retriever would cut them."""

import random
from importlib.resources import files

WORDS, SPREAD = 36, 0.8  # the median length, and the deviation of its logarithm


def mixed(count: int) -> list[str]:
    """From queries of a few words to passages that the model must truncate."""
    words = files("octavo.accuracy").joinpath("evaluation.txt").read_text("utf-8").split()
    rng, texts = random.Random(0), []
    for _ in range(count):
        length = min(round(WORDS * rng.lognormvariate(0, SPREAD)) + 1, len(words))
        first = int(rng.random() * (len(words) - length))
        texts.append(" ".join(words[first : first + length]))
    return texts
