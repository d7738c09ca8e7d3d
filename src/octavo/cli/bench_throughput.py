"""`octavo bench throughput`"""

import copy
from dataclasses import dataclass

from octavo.bench import offline
from octavo.bench.datasets import DatasetOptions
from octavo.cli.parser import Parser
from octavo.lora.request import LoRARequest
from octavo.spec import vllm_flags
from octavo.spec.errors import OctavoError
from octavo.spec.files import write_json
from octavo.spec.flags import Flags, flag
from octavo.spec.options import EngineOptions
from octavo.spec.sampling import MAX_CHOICES, SamplingParams
from octavo.spec.values import boolean, integer, output_file, text


@dataclass(frozen=True)
class ThroughputOptions(Flags):
    n: int = flag(1, integer(1, MAX_CHOICES), "answers to each prompt")
    disable_detokenize: bool = flag(False, boolean, "make no text of the answers")
    lora_path: str | None = flag(None, text, "an adapter for every request")
    output_json: str | None = flag(None, output_file, "where to save the results")


def run(prog: str, argv: list[str]) -> None:
    sets = (ThroughputOptions, DatasetOptions, EngineOptions)
    purpose = "Times many requests, sent at once."
    own, dataset, options = Parser(prog, purpose, *sets, vllm=vllm_flags.BENCH_THROUGHPUT).read(
        argv
    )
    if own.lora_path and not options.enable_lora:
        raise OctavoError("--lora-path needs --enable-lora. Pass both.")
    offline_engine, samples = offline.load(options, dataset)
    params = SamplingParams(n=own.n, detokenize=not own.disable_detokenize)
    lora = LoRARequest("bench", 1, own.lora_path) if own.lora_path else None
    adapter = offline_engine.adapters.get(lora) if lora else None
    if count := dataset.num_warmups:
        offline.time_samples(offline_engine, samples[:1] * count, params, False, adapter)
    before = copy.deepcopy(offline_engine.engine.acceptance)
    seconds = offline.time_samples(offline_engine, samples, params, True, adapter)
    prompt_tokens = sum(len(sample.prompt) for sample in samples)
    output_tokens = own.n * sum(sample.output_len for sample in samples)
    total = prompt_tokens + output_tokens
    drafts = offline.report_drafts(offline_engine, before)
    print(f"Total num prompt tokens:  {prompt_tokens}\nTotal num output tokens:  {output_tokens}")
    print(
        f"Throughput: {len(samples) / seconds:.2f} requests/s, "
        f"{total / seconds:.2f} total tokens/s, {output_tokens / seconds:.2f} output tokens/s"
    )
    if own.output_json:
        results = {
            "elapsed_time": seconds,
            "num_requests": len(samples),
            "total_num_tokens": total,
            "requests_per_second": len(samples) / seconds,
            "tokens_per_second": total / seconds,
        }
        write_json(own.output_json, results | drafts)
