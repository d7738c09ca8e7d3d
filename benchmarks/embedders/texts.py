"""Real text of mixed lengths: the project's own documents, cut as a retriever would cut them."""

import random
from pathlib import Path

ROOT = Path(__file__).parents[2]
WORDS, SPREAD = 36, 0.8  # the median length, and the deviation of its logarithm


def mixed(count: int) -> list[str]:
    """From queries of a few words to passages that the model must truncate."""
    files = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "LICENSE"]
    files += sorted(ROOT.glob("docs/*.md"))
    lines = (line for file in files for line in file.read_text(encoding="utf-8").splitlines())
    words = " ".join(line for line in lines if not line.startswith("|")).split()
    rng, texts = random.Random(0), []
    for _ in range(count):
        length = min(round(WORDS * rng.lognormvariate(0, SPREAD)) + 1, len(words))
        first = int(rng.random() * (len(words) - length))
        texts.append(" ".join(words[first : first + length]))
    return texts
