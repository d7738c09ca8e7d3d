"""Every family, by its `model_type`. The tests run each one that is here."""

from collections.abc import Callable
from typing import NamedTuple

from octavo.graph.builder import Builder
from octavo.models import (
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    granite,
    llama,
    ministral3,
    mixtures,
    olmo,
    phi,
    phi3,
    smollm3,
)
from octavo.models.blocks import Traced
from octavo.spec.fields import Fields


class Family(NamedTuple):
    architecture: str
    trace: Callable[[Builder, Fields], Traced]
    prefix: str = "model."  # of its tensors' names, but for the head's
    aliases: tuple[tuple[str, str], ...] = ()  # other names of modules, each with the usual one
    interleaved_experts: bool = False  # see `Naming`
    by_layer: bool = False  # it reads `per_layer_config`


class Wrapper(NamedTuple):
    """A vision model, whose text model runs alone."""

    architecture: str
    text: str  # the `model_type` of a `text_config` that names none
    tied: bool  # unless it says


_SPARSE = (
    ("mlp", "block_sparse_moe"),
    ("w1", "gate_proj"),
    ("w3", "up_proj"),
    ("w2", "down_proj"),
)
_GEMMA4 = (("moe.experts", "experts"),)
_GRANITE = (
    ("input_linear", "experts.gate_up_proj"),
    ("output_linear", "experts.down_proj"),
    ("router.layer", "router"),
)
FAMILIES = {
    "gemma2": Family("Gemma2ForCausalLM", gemma.gemma2),
    "gemma3_text": Family("Gemma3ForCausalLM", gemma.gemma3),
    "gemma4_text": Family("Gemma4ForCausalLM", gemma4.gemma4, aliases=_GEMMA4, by_layer=True),
    "glm": Family("GlmForCausalLM", glm.glm),
    "glm4": Family("Glm4ForCausalLM", glm.glm4),
    "glm4_moe": Family("Glm4MoeForCausalLM", mixtures.glm4_moe),
    "gpt2": Family("GPT2LMHeadModel", gpt2.gpt2, "transformer."),
    "gpt_oss": Family("GptOssForCausalLM", gpt_oss.gpt_oss, interleaved_experts=True),
    "granite": Family("GraniteForCausalLM", granite.granite),
    "granitemoe": Family("GraniteMoeForCausalLM", granite.granite_moe, aliases=_GRANITE),
    "llama": Family("LlamaForCausalLM", llama.llama),
    "minimax_m2": Family("MiniMaxM2ForCausalLM", mixtures.minimax_m2, aliases=_SPARSE),
    "ministral": Family("MinistralForCausalLM", llama.mistral),
    "ministral3": Family("Ministral3ForCausalLM", ministral3.ministral3),
    "mistral": Family("MistralForCausalLM", llama.mistral),
    "mixtral": Family("MixtralForCausalLM", mixtures.mixtral, aliases=_SPARSE),
    "olmo2": Family("Olmo2ForCausalLM", olmo.olmo2),
    "olmo3": Family("Olmo3ForCausalLM", olmo.olmo3),
    "olmoe": Family("OlmoeForCausalLM", mixtures.olmoe),
    "phi": Family("PhiForCausalLM", phi.phi),
    "phi3": Family("Phi3ForCausalLM", phi3.phi3),
    "qwen2": Family("Qwen2ForCausalLM", llama.qwen2),
    "qwen2_moe": Family("Qwen2MoeForCausalLM", mixtures.qwen2_moe),
    "qwen3": Family("Qwen3ForCausalLM", llama.qwen3),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", mixtures.qwen3_moe),
    "qwen3_vl_text": Family("", llama.qwen3_vl),  # only under its wrapper
    "smollm3": Family("SmolLM3ForCausalLM", smollm3.smollm3),
}
WRAPPERS = {
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", "gemma3_text", tied=True),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", "gemma4_text", tied=True),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration", "mistral", tied=False),
    "qwen3_vl": Wrapper("Qwen3VLForConditionalGeneration", "qwen3_vl_text", tied=False),
}
_ALL: dict[str, Family | Wrapper] = {**FAMILIES, **WRAPPERS}
# The `model_type` of each that a checkpoint may name.
ARCHITECTURES = {
    each.architecture: kind for kind, each in sorted(_ALL.items()) if each.architecture
}
