"""gpt-oss: attention with sinks, short windows in every other layer, and experts with biases."""

from dataclasses import replace
from functools import partial

from octavo.graph.builder import Builder
from octavo.models.blocks import Decoder, Traced, attend, project_qkv, sliding_layers
from octavo.models.experts import Mixture
from octavo.models.rope import make_rope, rope_settings
from octavo.spec.fields import Fields
from octavo.spec.ops import QUICK_GELU_SLOPE, Activate, Activation

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def gpt_oss(g: Builder, fields: Fields) -> Traced:
    c = Decoder.read(
        fields,
        max_position_embeddings=131072,
        num_key_value_heads=8,
        head_dim=64,
        rms_norm_eps=1e-5,
    )
    rope, length = make_rope(fields, rope_settings(fields, _YARN), c.head_size, c.max_length, 1.5e5)
    window = fields.size("sliding_window", fields.unless_null("sliding_window", 128))
    sliding = sliding_layers(fields, c.layers, lambda index: index % 2 == 0)
    if fields.number("swiglu_alpha", QUICK_GELU_SLOPE) != QUICK_GELU_SLOPE:
        fields.refuse(f"swiglu_alpha must be {QUICK_GELU_SLOPE}")
    clamped = Activate(Activation.QUICK_GELU, True, fields.number("swiglu_limit", 7.0))
    mixture = replace(Mixture.read(fields, 128, 4, c.mlp_size, c.activation), activation=clamped)
    bias = fields.get("attention_bias", bool, True)
    norm = partial(g.norm, epsilon=c.epsilon)

    x = g.embed("embed_tokens", c.vocab_size, c.hidden_size)
    for index in g.layers("layers", c.layers):
        spec = c.spec(window if sliding[index] else None)
        qkv = project_qkv(g, norm(x, "input_layernorm"), spec, bias=bias)
        x += attend(g, qkv, spec, rope, c.hidden_size, sinks="self_attn.sinks", bias=bias)
        y = norm(x, "post_attention_layernorm")
        routes = mixture.route(g, y, "mlp.router", biased=True)
        x += mixture.mix(g, y, routes, "mlp.experts", bias=True)
    return Traced(g.logits(norm(x, "norm"), c.vocab_size), length, c.tied)
