"""Times Octavo and vLLM's CPU build on the same requests, in alternation.

    python benchmarks/side_by_side.py --vllm-python PATH [--rounds 3] [WORKLOAD ...]

docs/performance.md says how to install vLLM. Each engine loads once, in a process of its own, and
is suspended while the other runs. Where the system allows it, neither has a network.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Requests, tokens in and tokens out.
WORKLOADS = {
    "batch": (16, 1024, 100),
    "chat": (32, 128, 128),
    "long": (4, 4096, 256),
    "single": (1, 32, 256),
}
WARM_UP = (2, 64, 16)
MARK = "seconds: "


def work(engine: str, model: str) -> None:
    """Answers each line of stdin, a workload, with its time. Both engines have the same API."""
    api = __import__(engine)
    llm = api.LLM(
        model,
        dtype="bfloat16",
        kv_cache_dtype="fp8",
        max_model_len=8192,
        enable_prefix_caching=False,
    )
    for line in sys.stdin:
        requests, tokens_in, tokens_out = json.loads(line)
        rng = random.Random(0)
        prompts = [
            {"prompt_token_ids": rng.choices(range(100, 40_000), k=tokens_in)}
            for _ in range(requests)
        ]
        params = api.SamplingParams(temperature=0, max_tokens=tokens_out, ignore_eos=True)
        began = time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - began
        if any(len(each.outputs[0].token_ids) != tokens_out for each in outputs):
            raise SystemExit(f"{engine} wrote too few tokens")
        print(f"\n{MARK}{seconds}", flush=True)


def vllm_settings(python: str) -> dict[str, str]:
    """What vLLM's documentation advises for a CPU, with telemetry off."""
    return {
        "LD_PRELOAD": str(Path(python).absolute().parents[1] / "lib" / "libiomp5.so"),
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
        "VLLM_NO_USAGE_STATS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_HOST_IP": "127.0.0.1",
    }


@contextlib.contextmanager
def start(engine: str, python: str, model: str) -> Iterator[subprocess.Popen[str]]:
    settings = {"HF_HUB_OFFLINE": "1", "VLLM_CPU_KVCACHE_SPACE": "2"}
    settings |= vllm_settings(python) if engine == "vllm" else {}
    offline = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if subprocess.run([*offline, "true"], capture_output=True).returncode:
        offline = []
    process = subprocess.Popen(
        [*offline, python, __file__, "--work", engine, model],
        env=os.environ | settings,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        measure(process, WARM_UP)
        yield process
    finally:
        os.killpg(process.pid, signal.SIGKILL)


def measure(process: subprocess.Popen[str], workload: tuple[int, int, int]) -> float:
    os.killpg(process.pid, signal.SIGCONT)
    print(json.dumps(workload), file=process.stdin, flush=True)
    for line in process.stdout:
        if line.startswith(MARK):
            os.killpg(process.pid, signal.SIGSTOP)
            return float(line.removeprefix(MARK))
    raise SystemExit("an engine ended early; its log is above")


def main() -> None:
    from huggingface_hub import snapshot_download

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=str(list(WORKLOADS)))
    parser.add_argument("--vllm-python", required=True, help="the Python that has vLLM")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()}")
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with (
        start("octavo", sys.executable, model) as ours,
        start("vllm", args.vllm_python, model) as theirs,
    ):
        print("| workload | Octavo, s | vLLM, s | speed-up |\n|---|---|---|---|")
        for name in args.workloads:
            rounds = [
                (measure(ours, WORKLOADS[name]), measure(theirs, WORKLOADS[name]))
                for _ in range(args.rounds)
            ]
            columns = [*zip(*rounds, strict=True), [slow / fast for fast, slow in rounds]]
            cells = (f"{statistics.median(c):.2f} ({min(c):.2f} to {max(c):.2f})" for c in columns)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        work(*sys.argv[2:])
    else:
        main()
