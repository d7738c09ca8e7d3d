"""Llama, and the families that differ from it only in settings: Mistral's and Qwen's."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

from octavo.graph.builder import Builder, Value
from octavo.models.blocks import Decoder, Traced, attend, mlp, project_qkv, sliding_layers
from octavo.models.rope import read_rope
from octavo.spec.fields import Fields

FeedForward = Callable[[Value, int], Value]  # takes the layer's index too


class QKNorm(Enum):
    HEADS = auto()  # each apart
    WHOLE = auto()


def llama(g: Builder, fields: Fields) -> Traced:
    c = Decoder.read(fields, max_position_embeddings=2048)
    bias, mlp_bias = (fields.get(key, bool, False) for key in ("attention_bias", "mlp_bias"))
    return trace(g, fields, c, no_windows(fields, c), (bias, bias, mlp_bias))


def mistral(g: Builder, fields: Fields) -> Traced:
    c = Decoder.read(fields, max_position_embeddings=131072, num_key_value_heads=8)
    return trace(g, fields, c, _windows(fields, c, first=0))


def qwen2(g: Builder, fields: Fields) -> Traced:
    c = Decoder.read(fields, max_position_embeddings=32768, num_key_value_heads=32)
    fields.get("attention_bias", bool, None)  # Q, K and V have one, whatever it says
    return trace(g, fields, c, _qwen_windows(fields, c), (True, False, False))


def qwen3(g: Builder, fields: Fields) -> Traced:
    c = Decoder.read(fields, max_position_embeddings=32768, num_key_value_heads=32, head_dim=128)
    bias = fields.get("attention_bias", bool, False)
    return trace(g, fields, c, _qwen_windows(fields, c), (bias, bias, False), qk_norm=QKNorm.HEADS)


def qwen3_vl(g: Builder, fields: Fields) -> Traced:
    """Text has one position on all three axes of its RoPE, which is then the plain one."""
    c = Decoder.read(fields, max_position_embeddings=128000, num_key_value_heads=32, head_dim=128)
    bias = fields.get("attention_bias", bool, False)
    windows = no_windows(fields, c)
    return trace(g, fields, c, windows, (bias, bias, False), qk_norm=QKNorm.HEADS, theta=5e5)


def trace(
    g: Builder,
    fields: Fields,
    c: Decoder,
    windows: Sequence[int | None],
    biases: tuple[bool, bool, bool] = (False, False, False),
    qk_norm: QKNorm | None = None,
    theta: float = 1e4,
    rotary: float | None = None,
    feed: FeedForward | None = None,
) -> Traced:
    """`biases` are for QKV, the output and the MLP, in whose place `feed` may stand."""
    rope, length = read_rope(fields, c.head_size, c.max_length, theta, rotary)
    heads: dict[str, Any] = {"size" if qk_norm is QKNorm.HEADS else "across_heads": c.head_size}
    qkv_bias, out_bias, mlp_bias = biases
    norm = partial(g.norm, epsilon=c.epsilon)

    x = g.embed("embed_tokens", c.vocab_size, c.hidden_size)
    for index in g.layers("layers", c.layers):
        spec = c.spec(windows[index])
        q, k, v = project_qkv(g, norm(x, "input_layernorm"), spec, bias=qkv_bias)
        if qk_norm:
            q, k = norm(q, "self_attn.q_norm", **heads), norm(k, "self_attn.k_norm", **heads)
        x += attend(g, (q, k, v), spec, rope, c.hidden_size, bias=out_bias)
        y = norm(x, "post_attention_layernorm")
        x += feed(y, index) if feed else mlp(g, y, c.mlp_size, c.activation, bias=mlp_bias)
    return Traced(g.logits(norm(x, "norm"), c.vocab_size), length, c.tied)


def _windows(fields: Fields, c: Decoder, first: int) -> list[int | None]:
    window = fields.size("sliding_window", fields.unless_null("sliding_window", 4096))
    sliding = sliding_layers(fields, c.layers, lambda index: index >= first)
    return [window if each else None for each in sliding]


def _qwen_windows(fields: Fields, c: Decoder) -> Sequence[int | None]:
    if fields.get("use_sliding_window", bool, False):
        return _windows(fields, c, fields.size("max_window_layers", 28, low=0))
    fields.size("sliding_window", None, low=-1)  # they give a size even when it is off
    return no_windows(fields, c)


def no_windows(fields: Fields, c: Decoder) -> list[None]:
    if any(sliding_layers(fields, c.layers, lambda index: False)):
        fields.warn("layer_types has sliding_attention, but no window is in use")
    return [None] * c.layers
