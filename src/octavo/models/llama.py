"""Llama, and the families that differ from it only in settings: Mistral, Qwen2 and Qwen3."""

from octavo.models.rope import read_rope
from octavo.spec.config import ModelConfig
from octavo.spec.errors import shown
from octavo.spec.fields import Fields
from octavo.spec.model import Ops, Part, Split, Tensor, Weight, Weights

PREFIX = "model."

_DEFAULT_LENGTHS = {"Llama": 2048, "Mistral": 131072, "Qwen2": 32768, "Qwen3": 32768}
_DEFAULT_KV_HEADS = {"Mistral": 8, "Qwen2": 32, "Qwen3": 32}
_LAYER_TYPES = ("full_attention", "attention", "sliding_attention")


def read_config(architecture: str, fields: Fields) -> ModelConfig:
    kind = architecture.removesuffix("ForCausalLM")
    hidden, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    layers = fields.size("num_hidden_layers", high=4096)
    usual = _DEFAULT_KV_HEADS.get(kind, heads)
    one_each = "num_key_value_heads" in fields.raw or heads % usual
    kv_heads = fields.size("num_key_value_heads", heads if one_each else usual)
    head_size = fields.size("head_dim", 128 if kind == "Qwen3" else hidden // heads, high=4096)
    if heads % kv_heads or not head_size:
        fields.refuse(f"{heads} heads do not fit {kv_heads} KV heads and hidden_size {hidden}")
    length = fields.size("max_position_embeddings", _DEFAULT_LENGTHS[kind])
    rope, length = read_rope(fields, head_size, length)
    bias = kind != "Mistral" and fields.get("attention_bias", bool, False)
    return ModelConfig(
        architecture=architecture,
        stored_dtype=fields.dtype(),
        vocab_size=fields.size("vocab_size"),
        hidden_size=hidden,
        mlp_size=fields.size("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        max_length=length,
        norm_epsilon=fields.number("rms_norm_eps", 1e-6),
        activation=fields.activation("hidden_act", "silu"),
        tied=fields.get("tie_word_embeddings", bool, False),
        windows=_windows(kind, fields, layers),
        score_scales=(head_size**-0.5,) * layers,
        rope=rope,
        qk_norm=kind == "Qwen3",
        qkv_bias=bias or kind == "Qwen2",
        out_bias=bias and kind != "Qwen2",
        mlp_bias=kind == "Llama" and fields.get("mlp_bias", bool, False),
    )


def _windows(kind: str, fields: Fields, layers: int) -> tuple[int | None, ...]:
    types = fields.get("layer_types", list, [])
    if types and len(types) < layers:
        fields.refuse(f"layer_types has {len(types)} items for {layers} layers")
    if unknown := [each for each in types if each not in _LAYER_TYPES]:
        fields.refuse(f"layer_types has {shown(unknown[0])}, not full or sliding attention")
    if kind != "Mistral" and (kind == "Llama" or not fields.get("use_sliding_window", bool, False)):
        if kind != "Llama":  # Qwen's configs give a size even when it is off
            fields.size("sliding_window", None, low=-1)
        if "sliding_attention" in types:
            fields.warn("layer_types has sliding_attention, but no window is in use")
        return (None,) * layers
    window = fields.size("sliding_window", None if "sliding_window" in fields.raw else 4096)
    if types:
        return tuple(window if each == "sliding_attention" else None for each in types[:layers])
    first = 0 if kind == "Mistral" else fields.size("max_window_layers", 28, low=0)
    return tuple(window if index >= first else None for index in range(layers))


def weights(config: ModelConfig) -> list[Weight]:
    hidden, vocab = config.hidden_size, config.vocab_size
    table = [Weight("tokens", (Part("embed_tokens.weight", vocab),), hidden, split=Split.ROWS)]
    for index in range(config.layers):
        table += _layer_weights(config, index)
    table.append(Weight("norm", (Part("norm.weight", hidden),)))
    if not config.tied:
        table.append(Weight("head", (Part("lm_head.weight", vocab),), hidden, split=Split.ROWS))
    return table


def _layer_weights(config: ModelConfig, index: int) -> list[Weight]:
    hidden, mlp = config.hidden_size, config.mlp_size
    q, kv = config.heads * config.head_size, config.kv_heads * config.head_size
    table = []

    def parts(sources: dict[str, int], suffix: str) -> tuple[Part, ...]:
        return tuple(Part(f"layers.{index}.{name}.{suffix}", n) for name, n in sources.items())

    def norm(name: str, source: str, size: int) -> None:
        table.append(Weight(name, parts({source: size}, "weight"), layer=index))

    def linear(name: str, sources: dict[str, int], inputs: int, bias: bool, split: Split) -> None:
        gated = name == "expand"
        matrix = Weight(name, parts(sources, "weight"), inputs, index, gated=gated, split=split)
        table.append(matrix)
        if bias:
            table.append(matrix.bias(parts(sources, "bias")))

    qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
    norm("attention_norm", "input_layernorm", hidden)
    linear("qkv", qkv, hidden, config.qkv_bias, Split.HEADS)
    if config.qk_norm:
        norm("q_norm", "self_attn.q_norm", config.head_size)
        norm("k_norm", "self_attn.k_norm", config.head_size)
    linear("out", {"self_attn.o_proj": hidden}, q, config.out_bias, Split.COLUMNS)
    norm("mlp_norm", "post_attention_layernorm", hidden)
    halves = {"mlp.gate_proj": mlp, "mlp.up_proj": mlp}
    linear("expand", halves, hidden, config.mlp_bias, Split.ROWS)
    linear("down", {"mlp.down_proj": hidden}, mlp, config.mlp_bias, Split.COLUMNS)
    return table


def embed(ops: Ops, w: Weights) -> Tensor:
    return ops.embed(w["tokens"])


def layer(
    ops: Ops, config: ModelConfig, index: int, w: Weights, x: Tensor, cache: Tensor
) -> tuple[Tensor, Tensor]:
    qkv = ops.linear(ops.norm(x, w["attention_norm"]), w["qkv"], w.get("qkv_bias"))
    scale, window = config.score_scales[index], config.windows[index]
    heads, cache = ops.attend(qkv, cache, scale, window, w.get("q_norm"), w.get("k_norm"))
    x = ops.project(heads, w["out"], w.get("out_bias"), residual=x)
    normed = ops.norm(x, w["mlp_norm"])
    wide = ops.expand(normed, w["expand"], w.get("expand_bias"), config.activation, gated=True)
    return ops.project(wide, w["down"], w.get("down_bias"), residual=x), cache


def head(ops: Ops, w: Weights, x: Tensor) -> Tensor:
    return ops.logits(ops.norm(ops.select(x), w["norm"]), w["head" if "head" in w else "tokens"])
