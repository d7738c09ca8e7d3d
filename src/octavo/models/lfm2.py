"""LFM2, dense or with experts: most layers have a short gated convolution in place of attention."""

from functools import partial
from typing import Any

from octavo.graph.builder import Builder, Value, cuts
from octavo.models.blocks import Decoder, Traced, attend, mlp, project_qkv
from octavo.models.experts import Mixture
from octavo.models.llama import FeedForward
from octavo.models.recurrent import ATTENTION, layer_kinds, read_taps
from octavo.models.rope import read_rope
from octavo.spec.fields import Fields
from octavo.spec.weights import Role

_MLP = ["feed_forward.gate_proj", "feed_forward.up_proj"], "feed_forward.down_proj"
# Published configs repeat some sizes under these names, and say how training began.
_INERT = """
    block_dim block_norm_eps block_use_swiglu block_use_xavier_init block_mlp_init_scale num_heads
    block_out_init_scale conv_dim conv_dim_out conv_use_xavier_init use_pos_enc
"""


def lfm2(g: Builder, fields: Fields) -> Traced:
    c = _read(fields, 12288)
    size = fields.size("block_ff_dim", c.mlp_size)
    factor = fields.number(key := "block_ffn_dim_multiplier", fields.unless_null(key, 1))
    unit = fields.size("block_multiple_of", 256)
    if fields.get("block_auto_adjust_ff_dim", bool, True):
        size = max(2 * size // 3, 1)
        size = max(-(-int(factor * size) // unit), 1) * unit if factor else size
    return _trace(g, fields, c, lambda x, index: mlp(g, x, size, c.activation, *_MLP))


def lfm2_moe(g: Builder, fields: Fields) -> Traced:
    c = _read(fields, 7168)
    mixture = Mixture.read(fields, 32, 4, fields.size("moe_intermediate_size", 1792), c.activation)
    dense = fields.size("num_dense_layers", 2, low=0)
    routing: dict[str, Any] = {
        "sigmoid": True,
        "bias": "feed_forward.expert_bias" * fields.get("use_expert_bias", bool, True),
        "normalize": fields.get("norm_topk_prob", bool, True),
        "scale": fields.number("routed_scaling_factor", 1.0),
    }

    def feed(x: Value, index: int) -> Value:
        if index < dense:
            return mlp(g, x, c.mlp_size, c.activation, *_MLP)
        routes = mixture.route(g, x, "feed_forward.gate", **routing)
        return mixture.mix(g, x, routes, "feed_forward.experts")

    return _trace(g, fields, c, feed)


def _read(fields: Fields, mlp_size: int) -> Decoder:
    fields.skip(*_INERT.split())
    return Decoder.read(
        fields,
        "norm_eps",
        norm_eps=1e-5,
        intermediate_size=mlp_size,
        max_position_embeddings=128000,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )


def _trace(g: Builder, fields: Fields, c: Decoder, feed: FeedForward) -> Traced:
    rope, length = read_rope(fields, c.head_size, c.max_length, theta=1e6)
    attending = fields.get("full_attn_idxs", list, range(c.layers))
    usual = [ATTENTION if index in attending else "conv" for index in range(c.layers)]
    kinds = layer_kinds(fields, usual, (ATTENTION, "conv"))
    taps, bias = read_taps(fields, "conv_L_cache", 3), fields.get("conv_bias", bool, False)
    norm, width = partial(g.norm, epsilon=c.epsilon), (c.hidden_size,)
    # Ranks share the convolution's channels as they do the heads.
    head_size = c.hidden_size // c.heads
    if head_size * c.heads != c.hidden_size:
        fields.refuse("hidden_size must be a multiple of num_attention_heads")
    project = partial(g.linear, role=Role.QKV, sections=width, bias=bias, head_size=head_size)

    x = g.embed("embed_tokens", c.vocab_size, c.hidden_size)
    for index in g.layers("layers", c.layers):
        y = norm(x, "operator_norm")
        if kinds[index] == ATTENTION:
            q, k, v = project_qkv(g, y, c.spec())
            q = norm(q, "self_attn.q_layernorm", size=c.head_size)
            k = norm(k, "self_attn.k_layernorm", size=c.head_size)
            x += attend(g, (q, k, v), c.spec(), rope, c.hidden_size, "self_attn.out_proj")
        else:
            modules = cuts("conv.in_proj", width * 3)
            before, after, y = (project(y, modules=[each]) for each in modules)
            y = g.convolve(before * y, ["conv.conv"], width, (head_size,), taps, bias, silu=False)
            x += g.linear(after * y, Role.OUT, ["conv.out_proj"], width, bias=bias)
        x += feed(norm(x, "ffn_norm"), index)
    logits = g.logits(norm(x, "embedding_norm"), c.vocab_size)
    return Traced(logits, length, fields.get("tie_embedding", bool, c.tied))
