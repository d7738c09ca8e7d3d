"""The engine's options: its flags, its YAML keys and the keyword arguments of `LLM`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from octavo.spec import vllm_flags
from octavo.spec.cache import LEAST_SLOTS
from octavo.spec.devices import CHIPS
from octavo.spec.errors import OctavoError, shown
from octavo.spec.flags import Flags, Table, flag, hint, sift
from octavo.spec.formats import parse_cache_dtype, parse_dtype, parse_skip_layers
from octavo.spec.speculation import (
    METHODS,
    MOST_DRAFT_TOKENS,
    Speculation,
    parse_method,
    parse_speculation,
)
from octavo.spec.values import (
    Secret,
    boolean,
    choice,
    integer,
    json_object,
    listed,
    number,
    positive,
    text,
)

LONGEST_THAT_FITS = -1
MOST_RANKS = 1024
# The fastest first.
INSTRUCTION_SETS = (
    "amx",
    "avx512bf16",
    "avx512vnni",
    "avx512",
    "avx2",
    "neondot",
    "neon",
    "portable",
)


def _length(value: Any) -> int:
    if str(value).strip().lower() in ("auto", "-1"):
        return LONGEST_THAT_FITS
    return int(integer(2)(value))


def _gibibytes(value: Any) -> float | None:
    return positive(2**20)(value) if number(value) else None


_device = choice(["auto", "cpu", "reference", "cuda", "rocm", "tpu", *CHIPS])
_quantization = choice(
    [
        "int8",
        "int4",
        "fp8",
        "gptq",
        "awq",
        "compressed-tensors",
        "mxfp4",
        "modelopt",
        "modelopt_fp4",
    ],
    gptq_marlin="gptq",
    awq_marlin="awq",
    fbgemm_fp8="fp8",
    nvfp4="modelopt_fp4",
    gpt_oss_mxfp4="mxfp4",
    quark="fp8",
)


def _method(value: Any) -> str | None:
    return None if str(value).lower() == "none" else str(_quantization(value))


# vLLM's other readers of safetensors. Mistral's repositories hold Transformers' files too.
_READERS = ("safetensors", "hf", "fastsafetensors", "instanttensor", "runai_streamer", "mistral")


def _token(value: Any) -> Secret | bool | None:
    """True stands for the saved token, as no value does. False sends none."""
    word = str(value).strip()
    if word.lower() in ("", "true", "false"):
        return False if word.lower() == "false" else None
    if not re.fullmatch(r"[!-~]{1,4096}", word):
        raise ValueError("must be one word of up to 4096 ASCII characters. Copy the token again.")
    return Secret(word)


@dataclass(frozen=True)
class EngineOptions(Flags):
    model: str = flag(None, text, "a name on the Hugging Face hub, or a folder")
    tokenizer: str | None = flag(None, text, "where the tokenizer is, if not with the model")
    revision: str | None = flag(None, text, "the model's branch, tag or commit on the hub")
    tokenizer_revision: str | None = flag(None, text, "the same for the tokenizer")
    hf_token: str | bool | None = flag(
        None, _token, "for a gated or private model (default: $HF_TOKEN)", optional=True, inert=True
    )
    download_dir: str | None = flag(None, text, "where downloads are kept")
    skip_tokenizer_init: bool = flag(False, boolean, "take and give token ids only")
    allow_control_tokens: bool = flag(
        False, boolean, "let the text of a chat's messages make tokens such as <|im_end|>"
    )
    load_format: str = flag(
        "auto",
        choice(["auto", "dummy"], **dict.fromkeys(_READERS, "auto")),
        "auto, or dummy for random weights from config.json alone",
    )
    hf_overrides: dict[str, Any] | None = flag(None, json_object, "JSON laid over config.json")
    dtype: str = flag("auto", parse_dtype, "of the weights: auto, bfloat16, float16 or float32")
    device: str = flag(
        "auto", _device, "auto, cpu, cuda, rocm, tpu, reference, or a name from `octavo devices`"
    )
    interpret: bool = flag(
        False, boolean, "run a GPU's or TPU's plan and kernels on the CPU, slowly"
    )
    cpu_threads: int | None = flag(None, integer(1, 1024), "default: one for each physical core")
    cpu_isa: str = flag(
        "auto",
        choice(["auto", *INSTRUCTION_SETS]),
        f"forces an instruction set: {', '.join(INSTRUCTION_SETS)}",
    )

    kv_cache_dtype: str = flag(
        "auto",
        parse_cache_dtype,
        "auto, int8, int4, fp8, fp8_e4m3, fp8_e5m2, fp8_per_token_head, bfloat16, float16 or "
        "float32; or one for each side, as in k=int8,v=int4",
    )
    kv_cache_dtype_skip_layers: tuple[int | str, ...] = flag(
        (), parse_skip_layers, "layers that keep the model's dtype, or sliding_window", many=True
    )
    kv_cache_profile: str | None = flag(None, text, "a file from `octavo calibrate`")
    max_model_len: int | None = flag(
        None, _length, "most tokens in a prompt and its answer; auto is the longest that fits"
    )
    gpu_memory_utilization: float | None = flag(
        None,
        positive(1),
        "share of the device's memory that the engine may take",
        "--device-memory-utilization",
    )
    kv_cache_memory_bytes: int | None = flag(
        None, integer(1, 2**60), "the cache's size, such as 2G; overrides the share"
    )
    request_memory_bytes: int | None = flag(
        None, integer(2**24, 2**60), "a server's memory for the requests that it holds, such as 2G"
    )
    block_size: int | None = flag(None, integer(1, 4096), "tokens in a block of the cache")
    num_gpu_blocks_override: int | None = flag(None, integer(1), "the cache's size in blocks")
    num_state_slots: int | None = flag(
        None, integer(LEAST_SLOTS, 2**20), "recurrent states to hold, running or as snapshots"
    )
    mamba_cache_dtype: str = flag(
        "auto", parse_dtype, "of recurrent states: auto (float32), bfloat16 or float16"
    )
    mamba_ssm_cache_dtype: str = flag("auto", parse_dtype, "the same; wins over the other")
    enable_prefix_caching: bool = flag(True, boolean, "reuse the cache of repeated prefixes")
    kv_offloading_size: float | None = flag(
        None, _gibibytes, "GiB of host memory for the blocks that a GPU or TPU evicts"
    )
    kv_cache_dir: str | None = flag(None, text, "a folder in which to keep blocks across restarts")
    kv_cache_dir_size: int = flag(
        2**34, integer(2**20, 2**50), "the most bytes in that folder, such as 50G"
    )

    enable_chunked_prefill: bool = flag(True, boolean, "split long prompts across steps")
    max_num_batched_tokens: int | None = flag(None, integer(1, 2**24), "most tokens in a step")
    max_num_seqs: int | None = flag(None, integer(1, 2**16), "most sequences in a step")
    scheduling_policy: str = flag(
        "fcfs", choice(["fcfs", "priority"]), "fcfs, or priority (lower goes first)"
    )

    tensor_parallel_size: int = flag(
        1, integer(1, MOST_RANKS), "ranks that share each layer", "-tp"
    )
    pipeline_parallel_size: int = flag(
        1, integer(1, MOST_RANKS), "stages that share the layers", "-pp"
    )
    distributed_executor_backend: str = flag(
        "mp", choice(["mp", "ray"], uni="mp"), "what starts the ranks: mp (on this host) or ray"
    )
    enforce_eager: bool = flag(False, boolean, "use no CUDA graphs")
    quantization: str | None = flag(
        None, _method, "int8, int4 or fp8 quantizes at load; default: the checkpoint's", "-q"
    )

    runner: str = flag(
        "auto", choice(["auto", "generate", "pooling"]), "auto, generate, or pooling"
    )
    convert: str = flag(
        "auto",
        choice(["auto", "none", "embed", "classify"]),
        "what to make of a model that was saved for another task: embed or classify",
    )
    pooler_config: dict[str, Any] | None = flag(
        None, json_object, "JSON with pooling_type, use_activation or dimensions"
    )

    enable_lora: bool = flag(False, boolean, "make room for LoRA adapters")
    max_loras: int = flag(1, integer(1, 256), "most adapters in a step; more take turns")
    max_lora_rank: int = flag(16, integer(1, 512), "the highest rank of an adapter")
    max_cpu_loras: int | None = flag(
        None, integer(1, 4096), "most adapters to keep in the host's memory"
    )
    lora_target_modules: tuple[str, ...] | None = flag(
        None, listed(text), "the modules that adapters may change (default: all)", many=True
    )

    speculative_config: Speculation | None = flag(
        None,
        parse_speculation,
        f"none, or JSON with a method ({', '.join(METHODS)}) and its settings",
        "-sc",
    )
    spec_method: str | None = flag(None, parse_method, "short for its method")
    spec_model: str | None = flag(None, text, "short for its model")
    spec_tokens: int | None = flag(
        None, integer(1, MOST_DRAFT_TOKENS), "short for its num_speculative_tokens"
    )

    seed: int = flag(0, integer(-(2**63), 2**64 - 1), "seeds requests that bring no seed")
    max_logprobs: int = flag(20, integer(-1), "most logprobs for a position; -1 for no limit")
    generation_config: str = flag(
        "auto", text, "sampling defaults: auto for the model's, vllm for none, or a folder"
    )
    override_generation_config: dict[str, Any] | None = flag(
        None, json_object, "JSON laid over the sampling defaults"
    )

    # Those of vLLM's flags that were given, and have no effect.
    ignored: tuple[str, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model is None:
            raise OctavoError("no model was given. Pass a name on the hub or a folder.")
        method, _, model, _, quantization, *_ = self.speculation
        if method == "draft_model" and not model:
            raise OctavoError(
                'the method "draft_model" needs a "model". Add it to --speculative-config.'
            )
        if method not in ("draft_model", "mtp", "none") and (model or quantization):
            raise OctavoError(
                '--speculative-config has settings for a draft model. Name one as "model", with '
                'the method "draft_model", or leave them out.'
            )

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def uses_ray(self) -> bool:
        return self.distributed_executor_backend == "ray"

    @property
    def dummy_weights(self) -> bool:
        return self.load_format == "dummy"

    @property
    def fixed_length(self) -> int | None:
        """--max-model-len, unless it is left to the planner."""
        return None if self.max_model_len == LONGEST_THAT_FITS else self.max_model_len

    @property
    def speculation(self) -> Speculation:
        """With the short flags laid over it, and the method that a model implies."""
        given = self.speculative_config or Speculation()
        method, model = self.spec_method or given.method, self.spec_model or given.model
        if model in ("ngram", "[ngram]", "suffix", "mtp"):  # as vLLM once had it
            method, model = method or parse_method(model), None
        return given._replace(
            method=method or (model and "draft_model"),
            model=model,
            num_speculative_tokens=self.spec_tokens or given.num_speculative_tokens,
        )

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Takes vLLM's other keywords too."""
        own = cls.flags()
        check_keywords(keywords, vllm_flags.ENGINE | own)
        others = {name: value for name, value in keywords.items() if name not in own}
        ignored = sift(others, vllm_flags.ENGINE)
        return cls(**{name: keywords[name] for name in keywords if name in own}, ignored=ignored)


def check_keywords(names: Iterable[str], known: Table) -> None:
    for name in names:
        if name not in known:
            raise OctavoError(f"unknown option {shown(name)}; {hint(name, known)}")
