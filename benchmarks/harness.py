"""Checks that lm-evaluation-harness scores the server as it scores Transformers, sample by sample,
on two small tasks that are made here. Its one argument is the `lm_eval` program."""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from launch import MODEL, serve

TOLERANCE = 1e-3  # on the logprob of an answer, with float32 on both sides
TASKS = {
    "sums_choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}],
    },
    "sums_write": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[right]}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder: Path) -> None:
    rng, rows = random.Random(0), []
    for _ in range(40):
        a, b = rng.randint(2, 40), rng.randint(2, 20)
        choices = [a + b + error for error in rng.sample([0, 1, -2, 10], 4)]
        question = f"3 + 4 = 7\n12 + 5 = 17\n{a} + {b} ="
        rows.append(
            {"q": question, "choices": list(map(str, choices)), "right": choices.index(a + b)}
        )
    data = folder / "sums.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    common |= {"test_split": "test", "doc_to_text": "q"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))


def evaluate(folder: Path, model: str, arguments: str) -> dict[str, Any]:
    """Each task's score, and the model's response to each sample."""
    command = [sys.argv[1], "--model", model, "--model_args", arguments, "--device", "cpu"]
    command += ["--tasks", ",".join(TASKS), "--include_path", str(folder), "--batch_size", "8"]
    subprocess.run([*command, "--log_samples", "--output_path", folder / model], check=True)
    results = {}
    for name, task in TASKS.items():
        (path,) = (folder / model).rglob(f"samples_{name}_*.jsonl")
        samples = sorted(map(json.loads, path.read_text().splitlines()), key=lambda s: s["doc_id"])
        metric = task["metric_list"][0]["metric"]
        score = sum(sample[metric] for sample in samples) / len(samples)
        results[name] = score, [each for sample in samples for each in sample["filtered_resps"]]
    return results


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        write_tasks(folder := Path(name))
        theirs = evaluate(folder, "hf", f"pretrained={MODEL},dtype=float32")
        with serve(MODEL, "--dtype", "float32") as (url, _):
            ours = evaluate(
                folder, "local-completions", f"model={MODEL},base_url={url}/v1/completions"
            )
    for task in TASKS:
        print(f"{task}: Transformers {theirs[task][0]:.3f}, Octavo {ours[task][0]:.3f}")
    pairs = zip(theirs["sums_choose"][1], ours["sums_choose"][1], strict=True)
    gap = max(abs(float(a[0]) - float(b[0])) for a, b in pairs)
    same_texts = theirs["sums_write"][1] == ours["sums_write"][1]
    print(f"Largest difference of a logprob: {gap:.1e}. Same texts: {same_texts}")
    if gap > TOLERANCE or not same_texts or any(theirs[t][0] != ours[t][0] for t in TASKS):
        sys.exit("The results differ.")


if __name__ == "__main__":
    main()
