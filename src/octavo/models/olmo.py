"""OLMo 2 and 3: a norm after each block and none before it, and one over all of Q and of K."""

from functools import partial

from octavo.graph.builder import Builder, Value
from octavo.models.blocks import Decoder, Traced, attend, mlp, project_qkv, sliding_layers
from octavo.models.rope import read_rope, read_ropes_by_layer
from octavo.spec.fields import Fields
from octavo.spec.ops import Rope

_THETA = 5e5  # OLMo 3's


def olmo2(g: Builder, fields: Fields) -> Traced:
    c = Decoder.read(fields, max_position_embeddings=2048, rms_norm_eps=1e-5)
    rope, length = read_rope(fields, c.head_size, c.max_length)
    return Traced(_logits(g, fields, c, [(None, rope)] * c.layers), length, c.tied)


def olmo3(g: Builder, fields: Fields) -> Traced:
    c = Decoder.read(fields, max_position_embeddings=2048, rms_norm_eps=1e-5)
    full, local = read_ropes_by_layer(fields, c.head_size, c.max_length, _THETA, _THETA)
    if (theta := fields.number("rope_theta", _THETA)) != _THETA:
        fields.warn(f"as in Transformers, rope_theta ({theta:g}) is for the full layers alone")
    window = fields.size("sliding_window", fields.unless_null("sliding_window", 4096))
    sliding = sliding_layers(fields, c.layers, lambda index: index % 4 < 3)
    layers = [(window, local) if each else (None, full) for each in sliding]
    return Traced(_logits(g, fields, c, layers), c.max_length, c.tied)


def _logits(g: Builder, fields: Fields, c: Decoder, layers: list[tuple[int | None, Rope]]) -> Value:
    bias = fields.get("attention_bias", bool, False)
    norm = partial(g.norm, epsilon=c.epsilon)

    x = g.embed("embed_tokens", c.vocab_size, c.hidden_size)
    for index in g.layers("layers", c.layers):
        window, rope = layers[index]
        q, k, v = project_qkv(g, x, spec := c.spec(window), bias=bias)
        q = norm(q, "self_attn.q_norm", across_heads=c.head_size)
        k = norm(k, "self_attn.k_norm", across_heads=c.head_size)
        y = attend(g, (q, k, v), spec, rope, c.hidden_size, bias=bias)
        x += norm(y, "post_attention_layernorm")
        x += norm(mlp(g, x, c.mlp_size, c.activation), "post_feedforward_layernorm")
    return g.logits(norm(x, "norm"), c.vocab_size)
