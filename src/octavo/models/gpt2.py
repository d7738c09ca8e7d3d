"""GPT-2: learned positions, layer norm, and a bias on every matmul."""

from functools import partial
from typing import Any

from octavo.graph.builder import Builder
from octavo.models.blocks import MOST_LAYERS, Traced, attend, mlp, project_qkv
from octavo.spec.fields import Fields
from octavo.spec.layers import LayerSpec
from octavo.spec.weights import Role

_CONV1D: dict[str, Any] = {"bias": True, "transposed": True}


def gpt2(g: Builder, fields: Fields) -> Traced:
    # Transformers takes other families' names too, and lets them win.
    hidden = fields.size("hidden_size", fields.size("n_embd", 768))
    heads = fields.size("num_attention_heads", fields.size("n_head", 12))
    layers = fields.size("n_layer", 12, high=MOST_LAYERS)
    layers = fields.size("num_hidden_layers", layers, high=MOST_LAYERS)
    if hidden % heads:
        fields.refuse(f"n_embd ({hidden}) must be a multiple of n_head ({heads})")
    fields.get("rope_parameters", dict, None)  # some tools add it to every config
    vocab, inner = fields.size("vocab_size", 50257), fields.size("n_inner", 4 * hidden)
    length = fields.size("max_position_embeddings", fields.size("n_positions", 1024))
    activation = fields.activation("activation_function", "gelu_new")
    scale = (hidden // heads) ** -0.5 if fields.get("scale_attn_weights", bool, True) else 1.0
    by_depth = fields.get("scale_attn_by_inverse_layer_idx", bool, False)
    norm = partial(g.norm, epsilon=fields.number("layer_norm_epsilon", 1e-5), bias=True)

    x = g.embed("wte", vocab, hidden) + g.embed("wpe", length, hidden, Role.POSITIONS)
    for index in g.layers("h", layers):
        spec = LayerSpec(heads, heads, hidden // heads, scale / (index + 1 if by_depth else 1))
        qkv = project_qkv(g, norm(x, "ln_1"), spec, ["attn.c_attn"], **_CONV1D)
        x += attend(g, qkv, spec, None, hidden, "attn.c_proj", **_CONV1D)
        x += mlp(
            g, norm(x, "ln_2"), inner, activation, ["mlp.c_fc"], "mlp.c_proj", False, **_CONV1D
        )
    logits = g.logits(norm(x, "ln_f"), vocab)
    return Traced(logits, length, fields.get("tie_word_embeddings", bool, True))
