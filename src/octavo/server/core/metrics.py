"""Prometheus metrics under vLLM's names, and the log line under load."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import prometheus_client as prometheus

from octavo.console import log
from octavo.engine import acceptance
from octavo.engine.wire import Load
from octavo.server.core.budget import Budget
from octavo.spec.plan import Plan
from octavo.spec.speculation import Acceptance

_SECONDS = [digit * 10.0**power for power in range(-3, 4) for digit in (1, 2.5, 5, 7.5)]
_TOKENS = [digit * 10**power for power in range(7) for digit in (1, 2, 5)]
_LABELS = ("model_name", "engine")
# Names from older releases of vLLM, which its production stack's dashboards still read.
_OLD_NAMES = {
    "vllm:kv_cache_usage_perc": "vllm:gpu_cache_usage_perc",
    "vllm:prefix_cache_queries": "vllm:gpu_prefix_cache_queries",
    "vllm:prefix_cache_hits": "vllm:gpu_prefix_cache_hits",
    "vllm:inter_token_latency_seconds": "vllm:time_per_output_token_seconds",
}


class Metrics:
    def __init__(self, model_name: str, plan: Plan, budget: Budget) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        self._labels = (model_name, "0")
        self._blocks = plan.blocks
        self._load = Load()
        self._slots = plan.config.adapter_slots
        self.adapters: Callable[[], tuple[list[str], list[str]]] = lambda: ([], [])

        gauge, counter = prometheus.Gauge, prometheus.Counter
        running = self._add(gauge, "num_requests_running", "Sequences that hold blocks.")
        running.set_function(lambda: self._load.running)
        waiting = self._add(gauge, "num_requests_waiting", "Sequences that wait for a place.")
        waiting.set_function(lambda: self._load.waiting)
        usage = self._add(gauge, "kv_cache_usage_perc", "Share of the blocks in use, from 0 to 1.")
        usage.set_function(lambda: self._load.used_blocks / self._blocks)
        claimed = self._add(gauge, "request_memory_usage_perc", "Share of the requests' budget.")
        claimed.set_function(lambda: budget.used / budget.size)
        self._add(gauge, "num_requests_swapped", "Always 0: a preempted sequence is recomputed.")
        host = self._add(gauge, "cpu_cache_usage_perc", "Share of --kv-offloading-size in use.")
        host.set_function(lambda: self._load.offloaded_bytes / (plan.offload_bytes or 1))
        cache = {
            "block_size": plan.block_size,
            "cache_dtype": plan.kv_format,
            "enable_prefix_caching": plan.prefix_caching,
            "num_gpu_blocks": plan.blocks // len(plan.groups),
            **({"num_state_slots": plan.states.slots} if plan.states else {}),
        }
        self._add(gauge, "cache_config_info", "The cache's settings, as labels.", cache).set(1)

        self._prompt = self._add(counter, "prompt_tokens", "Prompt tokens, cached ones included.")
        self._cached = self._add(counter, "prompt_tokens_cached", "Prompt tokens not computed.")
        self._generated = self._add(counter, "generation_tokens", "Tokens written.")
        self._queries = self._add(counter, "prefix_cache_queries", "Prompt tokens looked up.")
        self._hits = self._add(counter, "prefix_cache_hits", "Prompt tokens found in the cache.")
        self._tier_queries = self._add(
            counter, "external_prefix_cache_queries", "The rest, looked up in the tiers."
        )
        self._tier_hits = self._add(counter, "external_prefix_cache_hits", "Those found there.")
        self._preemptions = self._add(
            counter, "num_preemptions", "Sequences that lost their blocks."
        )
        self.corrupted = self._add(
            counter, "corrupted_requests", "Requests that failed on logits that are not finite."
        )
        ended = counter(
            "vllm:request_success",
            "Choices that have ended.",
            (*_LABELS, "finished_reason"),
            registry=self.registry,
        )
        reasons = ("stop", "length", "abort", "error")
        self.ended = {reason: ended.labels(*self._labels, reason) for reason in reasons}

        self._acceptance = self._logged_acceptance = Acceptance()
        self._drafts = self._add(counter, "spec_decode_num_drafts", "Drafts that were checked.")
        self._drafted = self._add(counter, "spec_decode_num_draft_tokens", "Tokens in them.")
        self._accepted = self._add(counter, "spec_decode_num_accepted_tokens", "Those kept.")
        by_place = counter(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Tokens kept, by their place in a draft.",
            (*_LABELS, "position"),
            registry=self.registry,
        )
        self._by_place = [by_place.labels(*self._labels, at) for at in range(plan.draft_tokens)]

        self.first_token = self._seconds("time_to_first_token", "From arrival to the first token.")
        self.inter_token = self._seconds("inter_token_latency", "From one token to the next.")
        self.latency = self._seconds("e2e_request_latency", "From arrival to the last token.")
        self.queue = self._seconds("request_queue_time", "From arrival to the first step.")
        self.prefill = self._seconds("request_prefill_time", "From then to the first token.")
        self.decode = self._seconds("request_decode_time", "From the first token to the last.")
        self.inference = self._seconds("request_inference_time", "From the first step to the last.")
        self.per_token = self._seconds("request_time_per_output_token", "An answer's mean gap.")
        self.longest_answer = self._tokens("request_max_num_generation_tokens", "Of its choices.")
        self.choices = self._tokens("request_params_n", "Choices of a request.")
        self.max_tokens = self._tokens("request_params_max_tokens", "Tokens that it may write.")
        self._computed = self._tokens("request_prefill_kv_computed_tokens", "Uncached in a prompt.")
        self._iteration = self._tokens("iteration_tokens_total", "Tokens that a step finished.")
        self.prompt_length = self._tokens("request_prompt_tokens", "Tokens in a prompt.")
        self.answer_length = self._tokens("request_generation_tokens", "Tokens in an answer.")

        self._caching, self._tiered = plan.prefix_caching, plan.offload_bytes or plan.disk_bytes
        self._logged = time.monotonic()
        self._new_prompt = self._new_generated = self._new_hits = 0
        self._step_prompt = 0

    def collect(self) -> Iterator[prometheus.Metric]:
        for family in self.registry.collect():
            yield family
            if old := _OLD_NAMES.get(family.name):
                twin = prometheus.Metric(old, f"The same as {family.name}.", family.type)
                for sample in family.samples:
                    twin.samples.append(sample._replace(name=sample.name.replace(family.name, old)))
                yield twin
        if self._slots:
            info = prometheus.Metric(
                "vllm:lora_requests_info", "Adapters in use, as labels.", "gauge"
            )
            running, waiting = map(",".join, self.adapters())
            labels = {"running_lora_adapters": running, "waiting_lora_adapters": waiting}
            # Gateways take the sample whose value is the latest time.
            info.add_sample(info.name, labels | {"max_lora": str(self._slots)}, time.time())
            yield info

    def count_prompt(self, tokens: int, cached: int, restored: int) -> None:
        self._prompt.inc(tokens)
        self._cached.inc(cached)
        self._computed.observe(tokens - cached)
        self._step_prompt += tokens - cached
        self._new_prompt += tokens
        if self._caching:
            self._queries.inc(tokens)
            self._hits.inc(cached - restored)
            self._new_hits += cached
        if self._tiered:
            self._tier_queries.inc(tokens - cached + restored)
            self._tier_hits.inc(restored)

    def count_step(self, generated: int, load: Load) -> None:
        self._generated.inc(generated)
        if generated or self._step_prompt:
            self._iteration.observe(self._step_prompt + generated)
            self._step_prompt = 0
        self._new_generated += generated
        self._preemptions.inc(load.preemptions - self._load.preemptions)
        self._load = load

    def count_drafts(self, total: Acceptance) -> None:
        if total.drafts != self._acceptance.drafts:
            new, self._acceptance = acceptance.since(self._acceptance, total), total
            self._drafts.inc(new.drafts)
            self._drafted.inc(new.draft_tokens)
            self._accepted.inc(new.accepted_tokens)
            for counter, count in zip(self._by_place, new.per_position, strict=False):
                counter.inc(count)

    def log(self) -> None:
        """Logs the time since the last call, unless it was idle."""
        now, load = time.monotonic(), self._load
        drafts = acceptance.describe(acceptance.since(self._logged_acceptance, self._acceptance))
        if self._new_prompt or self._new_generated or load.running or load.waiting:
            log.info(
                "Prompt %.1f tokens/s, generation %.1f tokens/s, running %d, waiting %d, "
                "KV cache %.1f%%, prefix hits %.1f%%%s",
                self._new_prompt / (now - self._logged),
                self._new_generated / (now - self._logged),
                load.running,
                load.waiting,
                100 * load.used_blocks / self._blocks,
                100 * self._new_hits / max(self._new_prompt, 1),
                drafts and f", {drafts}",
            )
        self._logged, self._logged_acceptance = now, self._acceptance
        self._new_prompt = self._new_generated = self._new_hits = 0

    def _add(
        self, kind: Any, name: str, help: str, labels: dict[str, Any] | None = None, **more: Any
    ) -> Any:
        labels = labels or {}
        metric = kind(f"vllm:{name}", help, (*_LABELS, *labels), registry=self.registry, **more)
        return metric.labels(*self._labels, *labels.values())

    def _seconds(self, name: str, help: str) -> Any:
        buckets = [round(bound, 4) for bound in _SECONDS]
        return self._add(prometheus.Histogram, f"{name}_seconds", help, buckets=buckets)

    def _tokens(self, name: str, help: str) -> Any:
        return self._add(prometheus.Histogram, name, help, buckets=_TOKENS)
