"""Where drafts come from, and how many of their tokens were kept."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from octavo.spec.errors import shown, suggest
from octavo.spec.formats import parse_cache_dtype
from octavo.spec.values import Parser, choice, integer, json_object, text

MOST_DRAFT_TOKENS = 63
LONGEST_MATCH = 32
METHODS = ("ngram", "suffix", "draft_model", "mtp")


class Speculation(NamedTuple):
    """The keys of `--speculative-config`. The plan fills in the method and the tokens."""

    method: str | None = None
    num_speculative_tokens: int | None = None
    model: str | None = None
    revision: str | None = None
    quantization: str | None = None
    kv_cache_dtype: str | None = None
    prompt_lookup_min: int = 1
    prompt_lookup_max: int = LONGEST_MATCH
    suffix_decoding_max_cached_requests: int = 10000


OFF = Speculation("none")


@dataclass
class Acceptance:
    """Since the engine started."""

    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    per_position: list[int] = field(default_factory=list)  # accepted, by their place in a draft

    def count(self, drafted: int, accepted: int) -> None:
        self.drafts += 1
        self.draft_tokens += drafted
        self.accepted_tokens += accepted
        for position in range(accepted):
            self.per_position[position] += 1


def parse_method(value: Any) -> str:
    word = str(value).strip().lower().replace("-", "_")
    word = "mtp" if word.endswith("_mtp") else word.removesuffix("_gpu").strip("[]")
    if word not in (*METHODS, "none"):
        raise ValueError(
            f"cannot be {shown(value)}, which Octavo does not have. Choose from "
            f"{', '.join(METHODS)} or none."
        )
    return word


_KEYS: dict[str, Parser] = {
    "method": parse_method,
    "num_speculative_tokens": integer(1, MOST_DRAFT_TOKENS),
    "model": text,
    "revision": text,
    "quantization": text,
    "kv_cache_dtype": parse_cache_dtype,
    "prompt_lookup_min": integer(1, LONGEST_MATCH),
    "prompt_lookup_max": integer(1, 1024),
    "suffix_decoding_max_cached_requests": integer(0),
}
# vLLM's settings of what Octavo decides step by step, or of how a draft model runs.
_INERT = """
    enforce_eager draft_tensor_parallel_size moe_backend attention_backend max_model_len
    code_revision index_share_for_mtp_iteration disable_padded_drafter_batch disable_by_batch_size
    disable_eagle_block_drop use_local_argmax_reduction num_speculative_tokens_per_batch_size
    suffix_decoding_max_tree_depth suffix_decoding_max_spec_factor suffix_decoding_min_token_prob
    enable_adaptive_verification draft_sample_method
""".split()  # noqa: SIM905
_EXACT = choice(["standard"], strict="standard", probabilistic="standard")


def parse_speculation(value: Any) -> Speculation:
    if isinstance(value, Speculation):
        return value
    if not isinstance(value, Mapping) and "{" not in str(value):
        value = {"method": value or "none"}
    settings = {}
    for key, each in json_object(value).items():
        if each is None or key in _INERT:
            continue
        if not (parse := _EXACT if key == "rejection_sample_method" else _KEYS.get(key)):
            raise ValueError(f"cannot have {shown(key)}; {suggest(str(key), _KEYS)}")
        try:
            settings[key] = parse(each)
        except ValueError as error:
            raise ValueError(f"{key} {error}") from None
    found = Speculation(**{key: settings[key] for key in settings.keys() & _KEYS})
    if found.prompt_lookup_min > found.prompt_lookup_max:
        raise ValueError("has a prompt_lookup_min above its prompt_lookup_max. Lower it.")
    return found
