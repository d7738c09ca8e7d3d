"""Answers a question about a folder of text, by embedding, reranking and chatting.

python examples/ask_folder.py docs "What does the server do on SIGTERM?"
"""

import argparse
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from octavo import LLM, OctavoError, PoolingParams, SamplingParams

LONGEST = 800  # characters of a passage
FOUND, KEPT = 20, 3  # passages that the embedder and then the reranker pass on


class Passage(NamedTuple):
    file: str
    text: str


def passages(folder: Path) -> Iterator[Passage]:
    """The paragraphs of each .txt and .md file. Long ones come in pieces."""
    for path in sorted(folder.rglob("*")):
        if path.suffix.lower() in (".txt", ".md") and path.is_file():
            try:
                text = path.read_text(encoding="utf-8-sig")
            except (OSError, UnicodeDecodeError) as error:
                sys.exit(f"Cannot read {path} as UTF-8 ({error}). Save it again, or move it.")
            for paragraph in re.split(r"\n\s*\n", text):
                for piece in textwrap.wrap(" ".join(paragraph.split()), LONGEST):
                    yield Passage(str(path.relative_to(folder)), piece)


def best(found: list[Passage], scores: ArrayLike, count: int) -> list[Passage]:
    return [found[index] for index in np.argsort(np.negative(scores), kind="stable")[:count]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    args = parser.parse_args()
    if not (found := list(passages(args.folder))):
        sys.exit(f"Found no text under {args.folder}. Name a folder with .txt or .md files.")

    with LLM(args.embedder) as embedder:
        texts = [args.question, *(each.text for each in found)]
        params = PoolingParams(use_activation=True, truncate_prompt_tokens=-1)  # of length 1
        vectors = np.array([each.outputs.embedding for each in embedder.embed(texts, params)])
        found = best(found, vectors[1:] @ vectors[0], FOUND)

    with LLM(args.reranker) as reranker:
        texts = [each.text for each in found]
        outputs = reranker.score(args.question, texts, truncate_prompt_tokens=-1)
        found = best(found, [each.outputs.score for each in outputs], KEPT)

    with LLM(args.model) as llm:
        notes = "\n\n".join(each.text for each in found)
        prompt = f"{notes}\n\nAnswer from the text above: {args.question}"
        greedy = SamplingParams(temperature=0, max_tokens=200)
        [output] = llm.chat([{"role": "user", "content": prompt}], greedy)
    sys.stdout.reconfigure(errors="replace")  # a pipe may not be UTF-8
    print(output.outputs[0].text)
    print("\nFrom:", ", ".join(dict.fromkeys(each.file for each in found)))


if __name__ == "__main__":
    try:
        main()
    except OctavoError as error:
        sys.exit(str(error))
