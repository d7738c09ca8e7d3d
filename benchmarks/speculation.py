"""Times real text with speculation and without, in alternation, and checks that no token differs.

Nothing is remembered from one prompt to the next, as a repeated answer would be drafted whole.
"""

import argparse
import statistics
import time
from dataclasses import replace
from importlib.resources import files
from typing import Any, NamedTuple

from contest.field import MIXTURE, SMALL
from contest.limits import processor

from octavo import LLM, SamplingParams
from octavo.engine.engine import Engine

MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
PARAGRAPHS = files("octavo.accuracy").joinpath("evaluation.txt").read_text("utf-8").split("\n\n")
STORY = "\n\n".join(PARAGRAPHS[1:6])
TOPICS = ["why the sea is salty", "how a bicycle stays upright", "what makes bread rise"]
TOPICS += ["why leaves fall", "how bees find flowers", "where rivers begin", "how glass is made"]
TOPICS += ["why cats purr"]
PEOPLE = ["Marit Holm, 34, is a nurse in Bergen. She rows and bakes. Write to marit@example.org."]
PEOPLE += ["Our driver in Porto is Rui Alves (rui@example.org), aged 51, who likes chess and fado."]
PEOPLE += ["A baker from Lyon, Anne Roux is 27 and keeps bees. Her address is anne@example.org."]
_WORDS = {"type": "string"}
_FIELDS = {"full_name": _WORDS, "age_in_years": {"type": "integer"}, "occupation": _WORDS}
_FIELDS |= {"home_town": _WORDS, "email_address": _WORDS}
_FIELDS |= {"hobbies": {"type": "array", "items": _WORDS, "maxItems": 3}}
PERSON = {"properties": _FIELDS, "required": [*_FIELDS], "additionalProperties": False}


class Work(NamedTuple):
    model: str
    prompts: list[str]
    params: dict[str, Any]
    chat: bool = True
    together: bool = False
    config: dict[str, str] | None = None


# The 360M does not obey "repeat this text", but it copies in a plain completion.
_QUOTE = [f"The text:\n\n{STORY}\n\nThe same text again:\n\n{STORY[:40]}"]
_ESSAYS = [f"Explain {topic}." for topic in TOPICS]
_BATCH = [f"Explain {topic} to {who}." for topic in TOPICS for who in ("a child", "me", "us", "Jo")]
_JSON = {"max_tokens": 120, "structured_outputs": {"json": {"type": "object"} | PERSON}}
_DRAFT = {"model": SMALL, "quantization": "int8"}
WORKS = {
    "quote": Work(MEDIUM, _QUOTE, {"max_tokens": 256}, chat=False),
    "quote-moe": Work(MIXTURE, _QUOTE, {"max_tokens": 256}, chat=False),
    "json": Work(MEDIUM, [f"Describe this person in JSON. {each}" for each in PEOPLE], _JSON),
    "draft-model": Work(MEDIUM, _ESSAYS[:3], {"max_tokens": 96}, config=_DRAFT),
    "free": Work(MEDIUM, _ESSAYS[:3], {"max_tokens": 96, "temperature": 0.8}),
    "free-moe": Work(MIXTURE, _ESSAYS[:2], {"max_tokens": 96, "temperature": 0.8}),
    "streams": Work(SMALL, _ESSAYS, {"max_tokens": 96, "temperature": 0.8}, together=True),
    "batch": Work(SMALL, _BATCH, {"max_tokens": 96, "temperature": 0.8}, together=True),
}


def answer(llm: LLM, engine: Engine, work: Work, prompts: list[str]) -> tuple[float, list[Any]]:
    params = SamplingParams(**{"temperature": 0, "seed": 1} | work.params)
    chats = [[{"role": "user", "content": each}] for each in prompts]
    llm._offline.engine = engine
    llm.reset_prefix_cache()
    began = time.perf_counter()
    outputs = (llm.chat if work.chat else llm.generate)(
        chats if work.chat else prompts, params, use_tqdm=False
    )
    return time.perf_counter() - began, [each.outputs[0].token_ids for each in outputs]


def compare(name: str, work: Work, rounds: int) -> str:
    groups = [work.prompts] if work.together else [[each] for each in work.prompts]
    with LLM(work.model, device="cpu", speculative_config=work.config) as llm:
        drafting = llm._offline.engine
        # On the same weights: where a second copy lies in memory can make a tenth of difference.
        plain = Engine(replace(drafting.plan, speculation=None), drafting.backend)
        seconds = {plain: [0.0] * rounds, drafting: [0.0] * rounds}
        for engine in seconds:  # compiles the grammar and the template
            answer(llm, engine, work._replace(params=work.params | {"max_tokens": 2}), groups[0])
        tokens, counts = 0, drafting.acceptance
        for turn in range(rounds):
            for at, prompts in enumerate(groups):
                results = {}
                for engine in list(seconds)[:: -1 if (turn + at) % 2 else 1]:
                    taken, results[engine] = answer(llm, engine, work, prompts)
                    seconds[engine][turn] += taken
                if results[plain] != results[drafting]:
                    raise SystemExit(f"{name}: the answers differ")
                tokens += sum(map(len, results[plain]))
    ratios = [off / on for off, on in zip(*seconds.values(), strict=True)]
    cells = [
        f"`{name}`",
        *(f"{tokens / rounds / statistics.median(each):.1f}" for each in seconds.values()),
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{counts.accepted_tokens / max(counts.draft_tokens, 1):.0%}",
        f"{tokens / (tokens - counts.accepted_tokens):.2f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", help=f"of {', '.join(WORKS)}; default: all")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.rounds < 1 or not set(args.works) <= set(WORKS):
        parser.error(f"pass at least one round, and works from {', '.join(WORKS)}")
    print(f"{processor()}\n\n| work | tokens/s off | on | speed | accepted | tokens a step |")
    print("|---" * 6 + "|")
    for name in args.works or WORKS:
        print(compare(name, WORKS[name], args.rounds), flush=True)


if __name__ == "__main__":
    main()
