"""Every family, by its `model_type`. The tests run each one that is here."""

from collections.abc import Callable
from typing import NamedTuple

from octavo.graph.builder import Builder
from octavo.models import gemma, glm, gpt2, granite, llama, ministral3, olmo, phi, phi3, smollm3
from octavo.models.blocks import Traced
from octavo.spec.fields import Fields


class Family(NamedTuple):
    architecture: str
    trace: Callable[[Builder, Fields], Traced]
    prefix: str = "model."  # of its tensors' names, but for the head's
    aliases: tuple[tuple[str, str], ...] = ()  # other names of modules, each with the usual one


class Wrapper(NamedTuple):
    """A vision model, whose text model runs alone."""

    architecture: str
    text: str  # the `model_type` of a `text_config` that names none
    tied: bool  # unless it says


FAMILIES = {
    "gemma2": Family("Gemma2ForCausalLM", gemma.gemma2),
    "gemma3_text": Family("Gemma3ForCausalLM", gemma.gemma3),
    "glm": Family("GlmForCausalLM", glm.glm),
    "glm4": Family("Glm4ForCausalLM", glm.glm4),
    "gpt2": Family("GPT2LMHeadModel", gpt2.gpt2, "transformer."),
    "granite": Family("GraniteForCausalLM", granite.granite),
    "llama": Family("LlamaForCausalLM", llama.llama),
    "ministral": Family("MinistralForCausalLM", llama.mistral),
    "ministral3": Family("Ministral3ForCausalLM", ministral3.ministral3),
    "mistral": Family("MistralForCausalLM", llama.mistral),
    "olmo2": Family("Olmo2ForCausalLM", olmo.olmo2),
    "olmo3": Family("Olmo3ForCausalLM", olmo.olmo3),
    "phi": Family("PhiForCausalLM", phi.phi),
    "phi3": Family("Phi3ForCausalLM", phi3.phi3),
    "qwen2": Family("Qwen2ForCausalLM", llama.qwen2),
    "qwen3": Family("Qwen3ForCausalLM", llama.qwen3),
    "qwen3_vl_text": Family("", llama.qwen3_vl),  # only under its wrapper
    "smollm3": Family("SmolLM3ForCausalLM", smollm3.smollm3),
}
WRAPPERS = {
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", "gemma3_text", tied=True),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration", "mistral", tied=False),
    "qwen3_vl": Wrapper("Qwen3VLForConditionalGeneration", "qwen3_vl_text", tied=False),
}
_ALL: dict[str, Family | Wrapper] = {**FAMILIES, **WRAPPERS}
# The `model_type` of each that a checkpoint may name.
ARCHITECTURES = {
    each.architecture: kind for kind, each in sorted(_ALL.items()) if each.architecture
}
