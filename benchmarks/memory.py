"""Measures peak resident memory against the plan's, with the cache full. Linux only.

    python benchmarks/memory.py MODEL --kv-cache-memory-bytes 256M [engine flags]

It prints one JSON object. The fill is a real prefill, so a large cache takes long.
"""

import json
import random
import sys
from pathlib import Path

from octavo import SamplingParams
from octavo.cli.parser import Parser
from octavo.engine.offline import OfflineEngine
from octavo.planning import sysfs
from octavo.spec.options import EngineOptions


def peak() -> int:
    return 1024 * sysfs.table(Path("/proc/self/status"))["VmHWM"]


def main() -> None:
    [options] = Parser("memory.py", __doc__, EngineOptions).read(sys.argv[1:])
    offline_engine = OfflineEngine(options)
    if tokenizer := offline_engine.frontend.tokenizer:
        tokenizer.hf.encode("")  # as `get_tokenizer()` does, which the plan allows for
    offline_engine.start()
    plan, rng = offline_engine.plan, random.Random(0)

    def run(count: int, length: int, params: SamplingParams) -> None:
        prompts = [rng.choices(range(plan.config.vocab_size), k=length) for _ in range(count)]
        offline_engine.complete(
            [offline_engine.accept(each, params) for each in prompts], show_progress=False
        )

    # Finished prompts stay cached, so distinct ones reach every block.
    length = (min(plan.max_model_len, 1024) - 1) // plan.block_size * plan.block_size
    run(-(-plan.cache_tokens // length), length, SamplingParams(temperature=0, max_tokens=1))
    filled = peak()

    # One step with the whole token budget, all sequences, and everything that sampling can do.
    everything = SamplingParams(
        max_tokens=2,
        top_p=0.9,
        repetition_penalty=1.1,
        presence_penalty=0.1,
        frequency_penalty=0.1,
        logprobs=options.max_logprobs,
        prompt_logprobs=options.max_logprobs,
    )
    run(plan.max_num_seqs, -(-plan.max_num_batched_tokens // plan.max_num_seqs), everything)
    worst = peak()

    figures = {
        "torch_imported": "torch" in sys.modules,
        "planned_cache_bytes": plan.cache_bytes,
        "allocated_cache_bytes": offline_engine.engine.backend.cache_report().bytes,
        "peak_bytes": plan.peak_bytes,
        "cache_full_bytes": filled,
        "worst_step_bytes": worst,
        "cache_full_share": round(filled / plan.peak_bytes, 3),
        "worst_step_share": round(worst / plan.peak_bytes, 3),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
