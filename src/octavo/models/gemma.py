"""Gemma 2 and 3: a norm before and after each block, and windows in most layers."""

from dataclasses import replace
from functools import partial
from typing import Any

from octavo.graph.builder import Builder
from octavo.models.blocks import Decoder, Traced, attend, mlp, project_qkv, sliding_layers
from octavo.models.rope import read_rope, read_ropes_by_layer
from octavo.spec.fields import Fields
from octavo.spec.ops import Rope

# A wrapper's text_config leaves out whatever has these values.
DEFAULTS: dict[str, Any] = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "activation_key": "hidden_activation",
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}


def gemma2(g: Builder, fields: Fields) -> Traced:
    c = Decoder.read(fields, **DEFAULTS, vocab_size=256000, max_position_embeddings=8192)
    rope, length = read_rope(fields, c.head_size, c.max_length)
    sliding = sliding_layers(fields, c.layers, lambda index: index % 2 == 0)
    scores, logits = (
        fields.number(key, fields.unless_null(key, usual))
        for key, usual in (("attn_logit_softcapping", 50.0), ("final_logit_softcapping", 30.0))
    )
    c = replace(c, max_length=length)
    return _trace(g, fields, c, sliding, (rope, rope), (scores, logits), qk_norm=False)


def gemma3(g: Builder, fields: Fields) -> Traced:
    c = Decoder.read(fields, **DEFAULTS, vocab_size=262208, max_position_embeddings=131072)
    local = fields.number("rope_local_base_freq", 1e4)
    ropes = read_ropes_by_layer(fields, c.head_size, c.max_length, 1e6, local)
    period = fields.size("sliding_window_pattern", 6)
    sliding = sliding_layers(fields, c.layers, lambda index: (index + 1) % period > 0)
    caps = None, fields.number("final_logit_softcapping", None)
    return _trace(g, fields, c, sliding, ropes, caps, qk_norm=True)


def _trace(
    g: Builder,
    fields: Fields,
    c: Decoder,
    sliding: list[bool],
    ropes: tuple[Rope, Rope],
    caps: tuple[float | None, float | None],
    qk_norm: bool,
) -> Traced:
    """`ropes` are for full and for sliding layers, and `caps` for scores and for logits."""
    if fields.get("use_bidirectional_attention", bool, False):
        fields.refuse("use_bidirectional_attention is true, and Octavo has only causal attention")
    # Older configs have these beside the keys that count.
    fields.get("hidden_act", str, None)
    fields.size("sliding_window_size", None)
    window = fields.size("sliding_window", fields.unless_null("sliding_window", 4096))
    scale = fields.number("query_pre_attn_scalar", 256) ** -0.5
    bias = fields.get("attention_bias", bool, False)
    norm = partial(g.norm, epsilon=c.epsilon, offset=1.0)

    x = g.embed("embed_tokens", c.vocab_size, c.hidden_size) * c.hidden_size**0.5
    for index in g.layers("layers", c.layers):
        spec = c.spec(window if sliding[index] else None, scale=scale, softcap=caps[0])
        q, k, v = project_qkv(g, norm(x, "input_layernorm"), spec, bias=bias)
        if qk_norm:
            q = norm(q, "self_attn.q_norm", size=c.head_size)
            k = norm(k, "self_attn.k_norm", size=c.head_size)
        y = attend(g, (q, k, v), spec, ropes[sliding[index]], c.hidden_size, bias=bias)
        x += norm(y, "post_attention_layernorm")
        y = mlp(g, norm(x, "pre_feedforward_layernorm"), c.mlp_size, c.activation)
        x += norm(y, "post_feedforward_layernorm")
    logits = g.softcap(g.logits(norm(x, "norm"), c.vocab_size), caps[1])
    return Traced(logits, c.max_length, c.tied)
