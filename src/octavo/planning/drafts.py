"""Chooses where drafts come from, and the options of a model that makes them."""

from dataclasses import replace

from octavo.spec.config import ModelConfig
from octavo.spec.devices import Device
from octavo.spec.errors import OctavoError
from octavo.spec.formats import parse_cache_dtype
from octavo.spec.options import EngineOptions
from octavo.spec.speculation import OFF, Speculation

_TOKENS = {"ngram": 15, "suffix": 15, "draft_model": 7, "mtp": 3}
_STEP_TOKENS = 256  # of a prompt, that a draft model on a CPU catches up with between two steps
_SEQUENCES = 16, 128  # that a model drafts for at a time: on a CPU, and elsewhere


def choose(options: EngineOptions, config: ModelConfig, device: Device) -> Speculation | None:
    asked = options.speculation
    if config.pooler and asked not in (OFF, Speculation()):
        raise OctavoError(f"{options.model} does not generate. Leave --speculative-config out.")
    by_default = device.backend == "cpu" and not config.pooler
    if asked.method == OFF.method or (asked == Speculation() and not by_default):
        return None
    if config.draft and options.uses_ray and not device.is_host:
        raise OctavoError(
            "a draft model runs in the engine's process, to which Ray gives no GPU. Pass "
            '--distributed-executor-backend mp, or the method "suffix".'
        )
    # Who turns the prefix cache off wants no request to profit from another.
    method = asked.method or ("suffix" if options.enable_prefix_caching else "ngram")
    tokens = asked.num_speculative_tokens or _TOKENS[method]
    return asked._replace(method=method, num_speculative_tokens=tokens)


def draft_options(
    options: EngineOptions, draft: ModelConfig, device: Device, step: tuple[int, int]
) -> EngineOptions:
    """`step` is the target's most tokens and sequences. An MTP head keeps up with all of those."""
    asked, (tokens, seqs) = options.speculation, step
    head, seqs = asked.method == "mtp", min(seqs, _SEQUENCES[not device.is_host])
    cache = options.kv_cache_dtype
    if len(draft.specs) == 1:  # whose blocks would all need the room of its 8-bit copy
        cache = parse_cache_dtype(cache.replace("int4", "int8"))
    return replace(
        options,
        model=asked.model or options.model,
        speculative_config=OFF,
        spec_method=None,
        spec_model=None,
        spec_tokens=None,
        quantization=asked.quantization or (options.quantization if head else None),
        kv_cache_dtype=asked.kv_cache_dtype or cache,
        kv_cache_dtype_skip_layers=(),
        kv_cache_profile=None,
        kv_offloading_size=None,
        kv_cache_dir=None,
        max_model_len=None,
        kv_cache_memory_bytes=None,
        num_gpu_blocks_override=None,
        num_state_slots=2 * seqs if draft.graph.states else None,
        enable_chunked_prefill=True,
        max_num_batched_tokens=min(tokens, _STEP_TOKENS) if device.is_host and not head else tokens,
        max_num_seqs=seqs,
        tensor_parallel_size=1,
        pipeline_parallel_size=1,
    )
