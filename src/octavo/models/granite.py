"""Granite: factors on the embedding, scores, blocks and logits. Granite 4 adds Mamba-2."""

from functools import partial

from octavo.graph.builder import Builder
from octavo.models.blocks import Decoder, Traced, attend, mlp, project_qkv
from octavo.models.experts import Mixture
from octavo.models.recurrent import (
    RECURRENT,
    Mamba,
    check_silu,
    check_time_steps,
    layer_kinds,
    read_recurrence,
    read_taps,
)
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


def granite_hybrid(g: Builder, fields: Fields) -> Traced:
    c = Decoder.read(fields, max_position_embeddings=2048)
    rope, length = read_rope(fields, c.head_size, c.max_length)
    rotary = rope if fields.word("position_embedding_type") == "rope" else None
    spec = c.spec(scale=fields.number("attention_multiplier", 1.0))
    residual = fields.number("residual_multiplier", 1.0)
    bias = fields.get("attention_bias", bool, False)
    kinds = layer_kinds(fields, [RECURRENT] * c.layers)
    fields.skip(*(key for key in fields.raw if str(key).startswith("mamba_")), "time_step_limit")
    mamba = _mamba(fields, c) if RECURRENT in kinds else None
    fields.skip("num_experts_per_tok", "normalization_function", "init_method")
    sparse = fields.size("num_local_experts", 8, low=0)
    mixture = Mixture.read(fields, 8, 2, c.mlp_size, c.activation) if sparse else None
    shared = fields.size("shared_intermediate_size", 1024)
    norm = partial(g.norm, epsilon=c.epsilon)

    x = g.embed("embed_tokens", c.vocab_size, c.hidden_size)
    x *= fields.number("embedding_multiplier", 1.0)
    for index in g.layers("layers", c.layers):
        normed = norm(x, "input_layernorm")
        if mamba and kinds[index] == RECURRENT:
            x += mamba.mix(g, normed, "mamba") * residual
        else:
            qkv = project_qkv(g, normed, spec, bias=bias)
            x += attend(g, qkv, spec, rotary, c.hidden_size, bias=bias) * residual
        normed = norm(x, "post_attention_layernorm")
        modules = ["shared_mlp.input_linear"], "shared_mlp.output_linear"
        x += mlp(g, normed, shared, c.activation, *modules) * residual
        if mixture:
            routes = mixture.route(g, normed, "block_sparse_moe.router", scale=residual)
            x += mixture.mix(g, normed, routes, "block_sparse_moe.experts")
    logits = g.logits(norm(x, "norm"), c.vocab_size)
    return Traced(logits * (1 / fields.number("logits_scaling", 1.0)), length, c.tied)


def _mamba(fields: Fields, c: Decoder) -> Mamba:
    inner = fields.size("mamba_expand", 2) * c.hidden_size
    size = inner // fields.size("mamba_n_heads", 128)
    given = {**fields.raw}
    if given.get("mamba_d_head") in (None, "auto"):
        given["mamba_d_head"] = size
    recurrence = read_recurrence(
        fields.within(given),
        mamba_n_heads=128,
        mamba_n_groups=1,
        mamba_d_state=256,
        mamba_d_head=size,
    )
    if recurrence.sections[2] != inner:
        fields.refuse("mamba_n_heads times mamba_d_head must be mamba_expand times hidden_size")
    check_silu(fields, "hidden_act")
    check_time_steps(fields)
    biases = fields.get("mamba_conv_bias", bool, True), fields.get("mamba_proj_bias", bool, False)
    return Mamba(recurrence, read_taps(fields, "mamba_d_conv"), *biases, c.epsilon)
