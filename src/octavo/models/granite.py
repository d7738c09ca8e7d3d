"""Granite 3, dense or with experts: factors on the embedding, scores, blocks and logits."""

from functools import partial

from octavo.graph.builder import Builder
from octavo.models.blocks import Decoder, Traced, attend, mlp, project_qkv
from octavo.models.experts import Mixture
from octavo.models.rope import read_rope
from octavo.spec.fields import Fields


def granite(g: Builder, fields: Fields, sparse: bool = False) -> Traced:
    c = Decoder.read(fields, max_position_embeddings=2048)
    rope, length = read_rope(fields, c.head_size, c.max_length)
    spec = c.spec(scale=fields.number("attention_multiplier", 1.0))
    residual = fields.number("residual_multiplier", 1.0)
    bias, mlp_bias = (fields.get(key, bool, False) for key in ("attention_bias", "mlp_bias"))
    mixture = Mixture.read(fields, 8, 2, c.mlp_size, c.activation) if sparse else None
    norm = partial(g.norm, epsilon=c.epsilon)

    x = g.embed("embed_tokens", c.vocab_size, c.hidden_size)
    x *= fields.number("embedding_multiplier", 1.0)
    for _ in g.layers("layers", c.layers):
        qkv = project_qkv(g, norm(x, "input_layernorm"), spec, bias=bias)
        x += attend(g, qkv, spec, rope, c.hidden_size, bias=bias) * residual
        normed = norm(x, "post_attention_layernorm")
        if mixture:
            routes = mixture.route(g, normed, "block_sparse_moe.router", scale=residual)
            x += mixture.mix(g, normed, routes, "block_sparse_moe.experts")
        else:
            x += mlp(g, normed, c.mlp_size, c.activation, bias=mlp_bias) * residual
    logits = g.logits(norm(x, "norm"), c.vocab_size)
    return Traced(logits * (1 / fields.number("logits_scaling", 1.0)), length, c.tied)


granite_moe = partial(granite, sparse=True)
