"""Compares `bench serve` with `bench throughput` on the same requests, in alternating runs.

Every run starts a fresh engine, so that none meets a prefix of the one before.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from launch import MODEL, OCTAVO, serve


def measure(*arguments: str, saving: str, key: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result.json")
        command = [*OCTAVO, "bench", *arguments, saving, str(path)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        results = json.loads(path.read_text())
    if results.get("failed"):
        raise SystemExit(f"{results['failed']} requests failed")
    return results[key]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--kv-cache-dtype", default="fp8")
    parser.add_argument("--num-prompts", default="64")
    parser.add_argument("--input-len", default="128")
    parser.add_argument("--output-len", default="128")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    engine = [given.model, "--kv-cache-dtype", given.kv_cache_dtype, "--generation-config", "vllm"]
    work = ["--num-prompts", given.num_prompts]
    work += ["--input-len", given.input_len, "--output-len", given.output_len]
    ratios = []
    for _ in range(given.rounds):
        offline = measure(
            "throughput", *engine, *work, saving="--output-json", key="tokens_per_second"
        )
        with serve(*engine) as (url, _):
            flags = ["--base-url", url, "--ignore-eos", "--save-result", *work]
            served = measure(
                "serve", *flags, saving="--result-filename", key="total_token_throughput"
            )
        ratios.append(served / offline)
        print(f"offline {offline:.0f}, served {served:.0f} tokens/s: {ratios[-1]:.1%}", flush=True)
    print(f"Served throughput is {statistics.median(ratios):.1%} of offline (median)")


if __name__ == "__main__":
    main()
