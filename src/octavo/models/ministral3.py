"""Ministral 3: Mistral, with queries that grow as the position passes the trained length."""

from functools import partial

from octavo.graph.builder import Builder
from octavo.models.blocks import Decoder, Traced, attend, mlp, project_qkv
from octavo.models.rope import make_rope, rope_settings
from octavo.spec.fields import Fields

_USUAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def ministral3(g: Builder, fields: Fields) -> Traced:
    c = Decoder.read(
        fields,
        max_position_embeddings=262144,
        num_key_value_heads=8,
        head_dim=128,
        rms_norm_eps=1e-5,
    )
    settings = rope_settings(fields, _USUAL_ROPE)
    beta = settings.raw.get("llama_4_scaling_beta") and settings.number("llama_4_scaling_beta")
    trained = settings.size("original_max_position_embeddings", c.max_length)
    rope, length = make_rope(fields, settings, c.head_size, c.max_length)
    spec = c.spec(fields.size("sliding_window", None))
    norm = partial(g.norm, epsilon=c.epsilon)

    x = g.embed("embed_tokens", c.vocab_size, c.hidden_size)
    for _ in g.layers("layers", c.layers):
        q, k, v = project_qkv(g, norm(x, "input_layernorm"), spec)
        if beta:  # it commutes with RoPE, which then stays within the attention kernel
            q = g.scale_by_position(q, beta, trained)
        x += attend(g, (q, k, v), spec, rope, c.hidden_size)
        x += mlp(g, norm(x, "post_attention_layernorm"), c.mlp_size, c.activation)
    return Traced(g.logits(norm(x, "norm"), c.vocab_size), length, c.tied)
