"""Times Octavo, ONNX Runtime, OpenVINO, sentence-transformers and vLLM on texts of mixed length,
text in and vectors out, in alternation.

Each engine runs in each of its precisions. One counts if every text's vector has a cosine of
--cosine to that of sentence-transformers in float32. A trial chooses each peer's batch size, and
Octavo gets no flag but the length. The first run installs the peers from PyPI and exports the
model, which must be a BERT with mean pooling. It needs Linux and a quiet machine.
"""

import argparse
import signal
import statistics
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from contest.install import Folder, log
from contest.limits import cores, processor
from contest.processes import EngineError
from embedders.processes import Embedder, fetch
from embedders.texts import mixed
from tokenizers import Tokenizer

ORACLE = "sentence-transformers", "float32"


class Contestant(NamedTuple):
    name: str
    precisions: tuple[str, ...]
    halves: tuple[str, ...] = ()  # more, which need a processor with bfloat16 instructions
    batches: tuple[int, ...] = (0,)  # texts at a time, if it pads


FIELD = {
    "octavo": Contestant("Octavo", ("auto", "float32")),
    "onnxruntime": Contestant("ONNX Runtime", ("int8", "float32"), (), (1, 2, 8, 32)),
    "openvino": Contestant("OpenVINO", ("f32",), ("bf16", "f16"), (1, 2, 8, 32)),
    ORACLE[0]: Contestant(ORACLE[0], ("float32",), ("bfloat16", "autocast"), (8, 32)),
    "vllm": Contestant("vLLM", ("float32",), ("bfloat16",)),
}


@dataclass
class Entry:
    engine: str
    precision: str
    embedder: Embedder
    batch: int
    cosines: np.ndarray
    holds: bool
    seconds: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, peers = parser.add_argument, list(FIELD)[1:]
    add("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    add("--peers", nargs="*", choices=peers, default=peers, help="default: all")
    add("--texts", type=int, default=512)
    add("--length", type=int, default=256, help="the tokens to which a text is truncated")
    add("--rounds", type=int, default=5)
    add("--cosine", type=float, default=0.9999)
    add("--folder", type=Path, default=Path(__file__).parent / ".peers", help="for the peers")
    args = parser.parse_args()
    if min(args.texts, args.length, args.rounds) < 1:
        parser.error("--texts, --length and --rounds must each be at least 1")
    return args


def qualify(args: argparse.Namespace, texts: list[str], stack: ExitStack) -> Iterator[Entry]:
    """Each engine's precisions, with their cosines. This also warms them up."""
    folder, has_halves = Folder(args.folder), "bf16" in Path("/proc/cpuinfo").read_text()

    def start(engine: str, precision: str) -> Embedder:
        model = folder.model(args.model)
        return stack.enter_context(closing(Embedder(folder, engine, model, precision, args.length)))

    with closing(start(*ORACLE)) as oracle:
        _, exact = oracle.run(texts, 8)
    for engine in ("octavo", *dict.fromkeys(args.peers)):
        _, precisions, halves, batches = FIELD[engine]
        for precision in halves * has_halves + precisions:
            embedder = start(engine, precision)
            _, vectors = embedder.run(texts, batches[0])
            lengths = np.linalg.norm(vectors, axis=1) * np.linalg.norm(exact, axis=1)
            cosines = (vectors * exact).sum(axis=1) / lengths
            # Twice, since a peer may compile a kernel for each new shape.
            trials = {batch: embedder.run(texts, batch)[0] for batch in batches * 2 if batch}
            batch, holds = min(batches, key=trials.get), cosines.min() >= args.cosine
            yield Entry(engine, precision, embedder, batch, cosines, holds)


def table(entries: list[Entry], texts: int, tokens: int) -> str:
    columns = "Engine", "Precision", "Batch", "Texts/s", "Tokens/s", "Least cosine", "Mean cosine"
    rows = [columns, ("---",) * len(columns)]
    for each in entries:
        speeds = (texts / max(each.seconds), texts / each.median, texts / min(each.seconds))
        rows.append(
            (
                FIELD[each.engine].name,
                each.precision + ("" if each.holds else " (falls short)"),
                str(each.batch or "packed"),
                "{1:.0f} ({0:.0f} to {2:.0f})".format(*speeds),
                f"{tokens / each.median:,.0f}",
                *(f"{cosine:.6f}" for cosine in (each.cosines.min(), each.cosines.mean())),
            )
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    args = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    model, texts = fetch(Folder(args.folder), args.model), mixed(args.texts)
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(args.length)
    lengths = list(map(len, tokenizer.encode_batch(texts)))
    try:
        with ExitStack() as stack:
            entries = list(qualify(args, texts, stack))
            for number in range(args.rounds):
                log(f"Round {number + 1}")
                for each in entries:
                    each.seconds.append(each.embedder.run(texts, each.batch)[0])
    except EngineError as error:
        sys.exit(f"{error}, or leave it out of --peers.")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
    print(
        f"{args.model} on {len(cores())} threads of {processor()}: {len(texts)} texts of "
        f"{min(lengths)} to {max(lengths)} tokens, {statistics.median(lengths):.0f} in the median\n"
    )
    print(table(entries, len(texts), sum(lengths)))
    ours = next((each for each in entries if each.holds and each.engine == "octavo"), None)
    if ours and (peers := [each for each in entries if each.holds and each.engine != "octavo"]):
        best = min(peers, key=lambda each: each.median)
        leads = [a / b for a, b in zip(best.seconds, ours.seconds, strict=True)]
        lead = f"{statistics.median(leads):.2f} ({min(leads):.2f} to {max(leads):.2f})"
        print(f"\nOctavo in {ours.precision} is {lead} times as fast as {FIELD[best.engine].name}.")


if __name__ == "__main__":
    main()
