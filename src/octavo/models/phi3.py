"""Phi-3 and Phi-4: Llama with its matmuls stored fused, partial RoPE and LongRoPE."""

from functools import partial

from octavo.graph.builder import Builder
from octavo.models.blocks import Decoder, Traced, attend, mlp, project_qkv
from octavo.models.rope import make_rope, rope_settings
from octavo.spec.fields import Fields


def phi3(g: Builder, fields: Fields) -> Traced:
    c = Decoder.read(fields, max_position_embeddings=4096, rms_norm_eps=1e-5)
    settings = rope_settings(fields)
    if settings.word("rope_type", "type") in ("su", "yarn"):  # LongRoPE's earlier names
        settings = settings.within({**settings.raw, "rope_type": "longrope"})
    rope, length = make_rope(fields, settings, c.head_size, c.max_length, partial=1.0)
    spec = c.spec(fields.size("sliding_window", None))
    for key in ("full_attn_mod", "interpolate_factor"):  # which Phi-4-mini has, and nothing reads
        fields.number(key, None)
    norm = partial(g.norm, epsilon=c.epsilon)

    x = g.embed("embed_tokens", c.vocab_size, c.hidden_size)
    for _ in g.layers("layers", c.layers):
        qkv = project_qkv(g, norm(x, "input_layernorm"), spec, ["self_attn.qkv_proj"])
        x += attend(g, qkv, spec, rope, c.hidden_size)
        normed = norm(x, "post_attention_layernorm")
        x += mlp(g, normed, c.mlp_size, c.activation, ["mlp.gate_up_proj"])
    return Traced(g.logits(norm(x, "norm"), c.vocab_size), length, c.tied)
