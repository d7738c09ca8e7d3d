"""GLM-4: interleaved RoPE on half of each head. The later ones also norm each block's result."""

from dataclasses import replace
from functools import partial

from octavo.graph.builder import Builder
from octavo.models.blocks import Decoder, Traced, attend, mlp, project_qkv
from octavo.models.rope import read_rope
from octavo.spec.fields import Fields


def glm(g: Builder, fields: Fields, norms_after: bool = False) -> Traced:
    c = Decoder.read(
        fields,
        max_position_embeddings=131072,
        num_key_value_heads=2,
        head_dim=128,
        rms_norm_eps=1.5625e-7,
    )
    rope, length = read_rope(fields, c.head_size, c.max_length, partial=0.5)
    rope, spec = replace(rope, interleaved=True), c.spec()
    bias = fields.get("attention_bias", bool, True)
    norm = partial(g.norm, epsilon=c.epsilon)

    x = g.embed("embed_tokens", c.vocab_size, c.hidden_size)
    for _ in g.layers("layers", c.layers):
        qkv = project_qkv(g, norm(x, "input_layernorm"), spec, bias=bias)
        y = attend(g, qkv, spec, rope, c.hidden_size)
        x += norm(y, "post_self_attn_layernorm") if norms_after else y
        normed = norm(x, "post_attention_layernorm")
        y = mlp(g, normed, c.mlp_size, c.activation, ["mlp.gate_up_proj"])
        x += norm(y, "post_mlp_layernorm") if norms_after else y
    return Traced(g.logits(norm(x, "norm"), c.vocab_size), length, c.tied)


glm4 = partial(glm, norms_after=True)
