"""Phi-1 and Phi-2: attention and the MLP side by side on one layer norm, and partial RoPE."""

from functools import partial

from octavo.graph.builder import Builder
from octavo.models.blocks import Decoder, Traced, attend, mlp, project_qkv
from octavo.models.rope import read_rope
from octavo.spec.fields import Fields


def phi(g: Builder, fields: Fields) -> Traced:
    c = Decoder.read(
        fields,
        epsilon_key="layer_norm_eps",
        layer_norm_eps=1e-5,
        hidden_act="gelu_new",
        max_position_embeddings=2048,
    )
    rope, length = read_rope(fields, c.head_size, c.max_length, partial=0.5)
    spec, qk_norm = c.spec(), fields.get("qk_layernorm", bool, False)
    norm = partial(g.norm, epsilon=c.epsilon, bias=True)

    x = g.embed("embed_tokens", c.vocab_size, c.hidden_size)
    for _ in g.layers("layers", c.layers):
        normed = norm(x, "input_layernorm")
        q, k, v = project_qkv(g, normed, spec, bias=True)
        if qk_norm:
            q = norm(q, "self_attn.q_layernorm", size=c.head_size)
            k = norm(k, "self_attn.k_layernorm", size=c.head_size)
        x += attend(g, (q, k, v), spec, rope, c.hidden_size, "self_attn.dense", bias=True)
        x += mlp(g, normed, c.mlp_size, c.activation, ["mlp.fc1"], "mlp.fc2", False, bias=True)
    return Traced(g.logits(norm(x, "final_layernorm"), c.vocab_size, bias=True), length, c.tied)
