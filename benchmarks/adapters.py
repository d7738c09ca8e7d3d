"""Times batches that four adapters share against the base alone, in alternation.

The adapters are random, and on every linear layer of the blocks. Speculation is off.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from contest.field import SMALL
from contest.limits import cores, processor
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.numpy import save_file

from octavo import LLM, SamplingParams
from octavo.lora.request import LoRARequest

ADAPTERS = 4
WORKS = {"decoding": (2, 32), "prompts": (64, 1)}  # the tokens of a prompt, and of its answer


def make_adapter(model: str, rank: int, number: int, folder: Path) -> LoRARequest:
    rng, tensors = np.random.default_rng(number), {}
    with safe_open(hf_hub_download(model, "model.safetensors"), "numpy") as base:
        for name in filter(lambda each: each.endswith("_proj.weight"), base.keys()):
            outputs, inputs = base.get_slice(name).get_shape()
            for factor, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
                key = f"base_model.model.{name.removesuffix('.weight')}.lora_{factor}.weight"
                tensors[key] = rng.standard_normal(shape, np.float32) / 100
    (folder := folder / str(number)).mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "base_model_name_or_path": model}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest(folder.name, number + 1, str(folder))


def seconds(llm: LLM, work: str, batch: int, adapters: list[LoRARequest]) -> float:
    length, answer = WORKS[work]
    tokens = np.random.default_rng(0).integers(100, 10_000, (batch, length)).tolist()
    params = SamplingParams(temperature=0, max_tokens=answer, ignore_eos=True)
    requests = [adapters[i % len(adapters)] for i in range(batch)] if adapters else None
    began = time.perf_counter()
    llm.generate(tokens, params, lora_request=requests, use_tqdm=False)
    return time.perf_counter() - began


def compare(sides: dict[LLM, list[LoRARequest]], work: str, batch: int, rounds: int) -> str:
    taken: dict[LLM, list[float]] = {llm: [] for llm in sides}
    for turn in range(rounds):
        for llm in list(sides)[:: -1 if turn % 2 else 1]:
            taken[llm].append(seconds(llm, work, batch, sides[llm]))
    costs = [1 - base / adapted for base, adapted in zip(*taken.values(), strict=True)]
    speeds = (batch * max(WORKS[work]) / statistics.median(each) for each in taken.values())
    cost = f"{statistics.median(costs):.1%} ({min(costs):.1%} to {max(costs):.1%})"
    return f"| {work} | {batch} | {' | '.join(f'{each:,.0f}' for each in speeds)} | {cost} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default=SMALL, help="on the hub, with one file of weights")
    add("--works", nargs="+", choices=WORKS, default=list(WORKS))
    add("--batches", nargs="+", type=int, default=[4, 8, 16])
    add("--rank", type=int, default=16)
    add("--rounds", type=int, default=11)
    args = parser.parse_args()
    if min(*args.batches, args.rank, args.rounds) < 1:
        parser.error("--batches, --rank and --rounds must each be at least 1")
    flags = {"device": "cpu", "speculative_config": "none", "enable_prefix_caching": False}
    room = {"enable_lora": True, "max_loras": ADAPTERS, "max_lora_rank": args.rank}
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(args.model, **flags) as base,
        LLM(args.model, **flags, **room) as adapted,
    ):
        adapters = [make_adapter(args.model, args.rank, i, Path(folder)) for i in range(ADAPTERS)]
        sides = {base: [], adapted: adapters}
        compare(sides, "prompts", ADAPTERS, 1)  # loads them
        print(f"{args.model} on {len(cores())} threads of {processor()}\n")
        print("| work | batch | tokens/s of the base | with adapters | cost |\n" + "|---" * 5 + "|")
        for work in args.works:
            for batch in args.batches:
                print(compare(sides, work, batch, args.rounds), flush=True)


if __name__ == "__main__":
    main()
