"""Every family, by its `model_type`. The tests run each one that is here."""

from collections.abc import Callable
from typing import NamedTuple

from octavo.graph.builder import Builder, Value
from octavo.models import (
    bert,
    deepseek,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    ministral3,
    mixtures,
    modernbert,
    nemotron_h,
    olmo,
    phi,
    phi3,
    qwen3_5,
    smollm3,
)
from octavo.models.blocks import Traced
from octavo.spec.fields import Fields
from octavo.spec.pooling import PoolingType

# Takes a pooled row, the count of labels, and whether it is for each token. Also says how to pool.
Classifier = Callable[[Builder, Fields, Value, int, bool], tuple[Value, PoolingType]]


class Family(NamedTuple):
    architecture: str
    trace: Callable[[Builder, Fields], Traced]
    prefixes: tuple[str, ...] = ("model.",)  # of its tensors' names, but for the head's
    aliases: tuple[tuple[str, str], ...] = ()  # other names of modules, each with the usual one
    interleaved_experts: bool = False  # see `Naming`
    by_layer: bool = False  # it reads `per_layer_config`
    classifier: Classifier | None = None  # an encoder's; all decoders have the same


class Wrapper(NamedTuple):
    """A vision model, whose text model runs alone."""

    architecture: str
    text: str  # the `model_type` of a `text_config` that names none
    tied: bool  # unless it says


_NUMBERED = (("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj"))
_SPARSE = (("mlp", "block_sparse_moe"), *_NUMBERED)
_QWEN3_5 = ("model.language_model.", "model.")  # Transformers saves it as its wrapper would
_KIMI = (("blocks", "layers"),)  # as Transformers saves them under the wrapper
_GEMMA4 = (("moe.experts", "experts"),)
_GRANITE = (
    ("block_sparse_moe.input_linear", "block_sparse_moe.experts.gate_up_proj"),
    ("block_sparse_moe.output_linear", "block_sparse_moe.experts.down_proj"),
    ("router.layer", "router"),
)
FAMILIES = {
    "deepseek_v3": Family("DeepseekV3ForCausalLM", deepseek.deepseek_v3, aliases=_KIMI),
    "gemma2": Family("Gemma2ForCausalLM", gemma.gemma2),
    "gemma3_text": Family("Gemma3ForCausalLM", gemma.gemma3),
    "gemma4_text": Family("Gemma4ForCausalLM", gemma4.gemma4, aliases=_GEMMA4, by_layer=True),
    "glm": Family("GlmForCausalLM", glm.glm),
    "glm4": Family("Glm4ForCausalLM", glm.glm4),
    "glm4_moe": Family("Glm4MoeForCausalLM", mixtures.glm4_moe),
    "gpt2": Family("GPT2LMHeadModel", gpt2.gpt2, ("transformer.",)),
    "gpt_oss": Family("GptOssForCausalLM", gpt_oss.gpt_oss, interleaved_experts=True),
    "granite": Family("GraniteForCausalLM", granite.granite),
    "granitemoe": Family("GraniteMoeForCausalLM", granite.granite_moe, aliases=_GRANITE),
    "granitemoehybrid": Family(
        "GraniteMoeHybridForCausalLM", granite.granite_hybrid, aliases=_GRANITE
    ),
    "lfm2": Family("Lfm2ForCausalLM", lfm2.lfm2, aliases=_NUMBERED),
    "lfm2_moe": Family("Lfm2MoeForCausalLM", lfm2.lfm2_moe, aliases=_NUMBERED),
    "llama": Family("LlamaForCausalLM", llama.llama),
    "minimax_m2": Family("MiniMaxM2ForCausalLM", mixtures.minimax_m2, aliases=_SPARSE),
    "ministral": Family("MinistralForCausalLM", llama.mistral),
    "ministral3": Family("Ministral3ForCausalLM", ministral3.ministral3),
    "mistral": Family("MistralForCausalLM", llama.mistral),
    "mixtral": Family("MixtralForCausalLM", mixtures.mixtral, aliases=_SPARSE),
    "nemotron_h": Family("NemotronHForCausalLM", nemotron_h.nemotron_h, ("backbone.", "model.")),
    "olmo2": Family("Olmo2ForCausalLM", olmo.olmo2),
    "olmo3": Family("Olmo3ForCausalLM", olmo.olmo3),
    "olmoe": Family("OlmoeForCausalLM", mixtures.olmoe),
    "phi": Family("PhiForCausalLM", phi.phi),
    "phi3": Family("Phi3ForCausalLM", phi3.phi3),
    "qwen2": Family("Qwen2ForCausalLM", llama.qwen2),
    "qwen2_moe": Family("Qwen2MoeForCausalLM", mixtures.qwen2_moe),
    "qwen3": Family("Qwen3ForCausalLM", llama.qwen3),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", qwen3_5.qwen3_5_moe, _QWEN3_5),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", qwen3_5.qwen3_5, _QWEN3_5),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", mixtures.qwen3_moe),
    "qwen3_next": Family("Qwen3NextForCausalLM", qwen3_5.qwen3_next),
    "qwen3_vl_text": Family("", llama.qwen3_vl),  # only under its wrapper
    "smollm3": Family("SmolLM3ForCausalLM", smollm3.smollm3),
}
_ROBERTA = Family("RobertaModel", bert.roberta, ("roberta.",), classifier=bert.roberta_classifier)
ENCODERS = {
    "bert": Family("BertModel", bert.bert, ("bert.",), classifier=bert.bert_classifier),
    "modernbert": Family(
        "ModernBertModel", modernbert.modernbert, classifier=modernbert.classifier
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA._replace(architecture="XLMRobertaModel"),
}
WRAPPERS = {
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", "gemma3_text", tied=True),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", "gemma4_text", tied=True),
    "kimi_k25": Wrapper("KimiK25ForConditionalGeneration", "deepseek_v3", tied=True),
    "lfm2_vl": Wrapper("Lfm2VlForConditionalGeneration", "lfm2", tied=True),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration", "mistral", tied=False),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", "qwen3_5_text", tied=False),
    "qwen3_5_moe": Wrapper("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text", tied=False),
    "qwen3_vl": Wrapper("Qwen3VLForConditionalGeneration", "qwen3_vl_text", tied=False),
}
# Other names of a `model_type` or of an architecture.
SYNONYMS = {
    "kimi_k2": "deepseek_v3",
    "Kimi_K25ForConditionalGeneration": "KimiK25ForConditionalGeneration",
}
# What some that are much asked for would need.
MISSING = {
    "deepseek_v4": "compressed sparse attention, hyper-connections and hash routing",
    "deepseek_v32": "sparse attention",
}
_ALL: dict[str, Family | Wrapper] = {**FAMILIES, **WRAPPERS}
# The `model_type` of each that a checkpoint may name.
ARCHITECTURES = {
    each.architecture: kind for kind, each in sorted(_ALL.items()) if each.architecture
}
