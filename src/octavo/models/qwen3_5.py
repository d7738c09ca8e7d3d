"""Qwen3.5 and Qwen3-Next: gated delta nets, and gated attention in every few layers."""

from functools import partial
from typing import Any

from octavo.graph.builder import Builder, Module, Value, cuts
from octavo.models.blocks import QKV, Decoder, Traced, mlp, project_qkv
from octavo.models.experts import Mixture
from octavo.models.llama import FeedForward
from octavo.models.mixtures import only, qwen_feed
from octavo.models.recurrent import (
    ATTENTION,
    RECURRENT,
    check_silu,
    layer_kinds,
    read_recurrence,
    read_taps,
)
from octavo.models.rope import read_rope
from octavo.spec.fields import Fields
from octavo.spec.layers import RecurrenceSpec
from octavo.spec.ops import Activation
from octavo.spec.weights import Role

_DEFAULTS: dict[str, Any] = {"max_position_embeddings": 32768, "head_dim": 256}


def qwen3_5(g: Builder, fields: Fields) -> Traced:
    c = Decoder.read(fields, **_DEFAULTS, num_key_value_heads=4)
    return _trace(g, fields, c, lambda x, index: mlp(g, x, c.mlp_size, c.activation))


def qwen3_5_moe(g: Builder, fields: Fields, older: bool = False) -> Traced:
    c = Decoder.read(fields, **_DEFAULTS, num_key_value_heads=2, intermediate_size=5632)
    count, top = (512, 10) if older else (256, 8)
    size = fields.size("moe_intermediate_size", 512)
    mixture = Mixture.read(fields, count, top, size, c.activation)
    shared = fields.size("shared_expert_intermediate_size", 512)
    return _trace(g, fields, c, qwen_feed(g, fields, c, mixture, shared, normalize=True), older)


qwen3_next = partial(qwen3_5_moe, older=True)


def _trace(
    g: Builder, fields: Fields, c: Decoder, feed: FeedForward, older: bool = False
) -> Traced:
    """Text has one position on all three axes of Qwen3.5's RoPE, which is then the plain one."""
    rope, length = read_rope(fields, c.head_size, c.max_length, partial=0.25)
    interval = fields.size("full_attention_interval", 4)
    usual = [RECURRENT if (index + 1) % interval else ATTENTION for index in range(c.layers)]
    kinds, taps = layer_kinds(fields, usual), read_taps(fields, "linear_conv_kernel_dim")
    recurrence = read_recurrence(
        fields,
        linear_num_value_heads=32,
        linear_num_key_heads=16,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
    )
    check_silu(fields, "hidden_act")
    only(fields, attn_output_gate=True)
    spec, bias = c.spec(), fields.get("attention_bias", bool, False)
    norm = partial(g.norm, epsilon=c.epsilon, offset=1.0)

    def attend(x: Value) -> Value:
        queries, gates = cuts(QKV[0], (c.head_size, c.head_size), c.heads)
        q, k, v = project_qkv(g, x, spec, [queries, *QKV[1:]], bias=bias)
        q = g.rope(norm(q, "self_attn.q_norm", size=c.head_size), rope)
        k = g.rope(norm(k, "self_attn.k_norm", size=c.head_size), rope)
        y = g.attention((q, k, v), spec)
        gate = g.linear(x, Role.QKV, [gates], (y.width,), bias=bias, head_size=c.head_size)
        y = g.sigmoid_gate(y, gate)
        return g.linear(y, Role.OUT, ["self_attn.o_proj"], (x.width,), bias=bias)

    x = g.embed("embed_tokens", c.vocab_size, c.hidden_size)
    for index in g.layers("layers", c.layers):
        y = norm(x, "input_layernorm")
        if kinds[index] == ATTENTION:
            x += attend(y)
        else:
            x += _delta_net(g, y, recurrence, taps, c.epsilon, older)
        x += feed(norm(x, "post_attention_layernorm"), index)
    return Traced(g.logits(norm(x, "norm"), c.vocab_size), length, c.tied, ("mtp",))


def _delta_net(
    g: Builder, x: Value, spec: RecurrenceSpec, taps: int, epsilon: float, older: bool
) -> Value:
    modules: list[Module] = [f"linear_attn.in_proj_{each}" for each in ("qkv", "z", "b", "a")]
    if older:  # Qwen3-Next has two tensors, each in the order of the key heads
        group, key = spec.heads // spec.key_heads, spec.key_size
        sizes = key, key, group * spec.value_size, group * spec.value_size
        modules = cuts("linear_attn.in_proj_qkvz", sizes, spec.key_heads)
        modules += cuts("linear_attn.in_proj_ba", (group, group), spec.key_heads)
    *parts, z, b, a = modules
    qkv = g.linear(x, Role.QKV, parts, spec.sections, head_size=spec.sizes)
    qkv = g.convolve(qkv, ["linear_attn.conv1d"], spec.sections, spec.sizes, taps, bias=False)
    gates = g.linear(x, Role.GATES, [a, b], (spec.heads, spec.heads))
    y = g.recur(qkv, gates, spec, "linear_attn")
    y = g.norm(y, "linear_attn.norm", epsilon, size=spec.value_size)
    gate = g.linear(x, Role.QKV, [z], (y.width,), head_size=spec.value_size)
    y *= g.activate(gate, Activation.SILU)
    return g.linear(y, Role.OUT, ["linear_attn.out_proj"], (x.width,))
