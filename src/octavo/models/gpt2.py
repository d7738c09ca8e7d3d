"""GPT-2: learned positions, layer norm, and a bias on every matmul."""

from octavo.spec.config import ModelConfig
from octavo.spec.fields import Fields
from octavo.spec.model import Ops, Part, Split, Tensor, Weight, Weights

PREFIX = "transformer."

_SPLITS = {"qkv": Split.HEADS, "out": Split.COLUMNS, "expand": Split.ROWS, "down": Split.COLUMNS}


def read_config(architecture: str, fields: Fields) -> ModelConfig:
    # Transformers takes other families' names too, and lets them win.
    hidden = fields.size("hidden_size", fields.size("n_embd", 768))
    heads = fields.size("num_attention_heads", fields.size("n_head", 12))
    layers = fields.size("num_hidden_layers", fields.size("n_layer", 12, high=4096), high=4096)
    if hidden % heads:
        fields.refuse(f"n_embd ({hidden}) must be a multiple of n_head ({heads})")
    fields.get("rope_parameters", dict, None)  # some tools add it to every config
    scale = (hidden // heads) ** -0.5 if fields.get("scale_attn_weights", bool, True) else 1.0
    by_depth = fields.get("scale_attn_by_inverse_layer_idx", bool, False)
    return ModelConfig(
        architecture=architecture,
        stored_dtype=fields.dtype(),
        vocab_size=fields.size("vocab_size", 50257),
        hidden_size=hidden,
        mlp_size=fields.size("n_inner", 4 * hidden),
        layers=layers,
        heads=heads,
        kv_heads=heads,
        head_size=hidden // heads,
        max_length=fields.size("max_position_embeddings", fields.size("n_positions", 1024)),
        norm_epsilon=fields.number("layer_norm_epsilon", 1e-5),
        activation=fields.activation("activation_function", "gelu_new"),
        tied=fields.get("tie_word_embeddings", bool, True),
        windows=(None,) * layers,
        score_scales=tuple(scale / (index + 1 if by_depth else 1) for index in range(layers)),
    )


def weights(config: ModelConfig) -> list[Weight]:
    hidden, mlp = config.hidden_size, config.mlp_size
    table = [
        Weight("tokens", (Part("wte.weight", config.vocab_size),), hidden, split=Split.ROWS),
        Weight("positions", (Part("wpe.weight", config.max_length),), hidden),
    ]

    def with_bias(name: str, source: str, rows: int, inputs: int | None, at: int | None) -> None:
        parts, split = (Part(f"{source}.weight", rows),), _SPLITS.get(name)
        weight = Weight(name, parts, inputs, at, transposed=inputs is not None, split=split)
        table.extend((weight, weight.bias((Part(f"{source}.bias", rows),))))

    for i in range(config.layers):
        with_bias("attention_norm", f"h.{i}.ln_1", hidden, None, i)
        with_bias("qkv", f"h.{i}.attn.c_attn", config.qkv_size, hidden, i)
        with_bias("out", f"h.{i}.attn.c_proj", hidden, config.heads * config.head_size, i)
        with_bias("mlp_norm", f"h.{i}.ln_2", hidden, None, i)
        with_bias("expand", f"h.{i}.mlp.c_fc", mlp, hidden, i)
        with_bias("down", f"h.{i}.mlp.c_proj", hidden, mlp, i)
    with_bias("norm", "ln_f", hidden, None, None)
    if not config.tied:
        head = (Part("lm_head.weight", config.vocab_size),)
        table.append(Weight("head", head, hidden, split=Split.ROWS))
    return table


def embed(ops: Ops, w: Weights) -> Tensor:
    return ops.embed(w["tokens"], w["positions"])


def layer(
    ops: Ops, config: ModelConfig, index: int, w: Weights, x: Tensor, cache: Tensor
) -> tuple[Tensor, Tensor]:
    normed = ops.norm(x, w["attention_norm"], w["attention_norm_bias"])
    qkv = ops.linear(normed, w["qkv"], w["qkv_bias"])
    heads, cache = ops.attend(qkv, cache, config.score_scales[index])
    x = ops.project(heads, w["out"], w["out_bias"], residual=x)
    normed = ops.norm(x, w["mlp_norm"], w["mlp_norm_bias"])
    wide = ops.expand(normed, w["expand"], w["expand_bias"], config.activation, gated=False)
    return ops.project(wide, w["down"], w["down_bias"], residual=x), cache


def head(ops: Ops, w: Weights, x: Tensor) -> Tensor:
    normed = ops.norm(ops.select(x), w["norm"], w["norm_bias"])
    return ops.logits(normed, w["head" if "head" in w else "tokens"])
