"""The mixtures of experts whose layers are otherwise Llama's."""

from functools import partial
from typing import Any

from octavo.graph.builder import Builder, Value
from octavo.models.blocks import Decoder, Traced, mlp, sliding_layers
from octavo.models.experts import Mixture
from octavo.models.llama import FeedForward, QKNorm, no_windows, trace
from octavo.spec.errors import shown
from octavo.spec.fields import Fields
from octavo.spec.weights import Role


def mixtral(g: Builder, fields: Fields) -> Traced:
    c = Decoder.read(
        fields, max_position_embeddings=131072, num_key_value_heads=8, rms_norm_eps=1e-5
    )
    feed = partial(_sparse_block, g, Mixture.read(fields, 8, 2, c.mlp_size, c.activation))
    windows = [fields.size("sliding_window", None)] * c.layers
    return trace(g, fields, c, windows, theta=1e6, feed=feed)


def minimax_m2(g: Builder, fields: Fields) -> Traced:
    c = Decoder.read(fields, max_position_embeddings=196608, num_key_value_heads=8, head_dim=128)
    only(fields, scoring_func="sigmoid", use_routing_bias=True)
    only(fields, qk_norm_type="per_layer", use_qk_norm=True)
    if 0 in fields.get("attn_type_list", list, []):
        fields.refuse("attn_type_list asks for linear attention, which Octavo does not have")
    mixture = Mixture.read(fields, 256, 8, c.mlp_size, c.activation)
    bias = "block_sparse_moe.e_score_correction_bias"
    feed = partial(_sparse_block, g, mixture, sigmoid=True, bias=bias)
    share = fields.size("rotary_dim", c.head_size, high=c.head_size) / c.head_size
    settings: dict[str, Any] = {"qk_norm": QKNorm.WHOLE, "theta": 5e6, "rotary": share}
    return trace(g, fields, c, no_windows(fields, c), **settings, feed=feed)


def olmoe(g: Builder, fields: Fields) -> Traced:
    c = Decoder.read(fields, max_position_embeddings=4096, rms_norm_eps=1e-5)
    if fields.number("clip_qkv", None):
        fields.refuse("clip_qkv is set, and Octavo does not clip Q, K and V")
    mixture = Mixture.read(fields, 64, 8, c.mlp_size, c.activation)
    normalize = fields.get("norm_topk_prob", bool, False)
    bias = fields.get("attention_bias", bool, False)

    def feed(x: Value, index: int) -> Value:
        return _routed(g, mixture, x, normalize=normalize)

    return trace(g, fields, c, no_windows(fields, c), (bias, bias, False), QKNorm.WHOLE, feed=feed)


def qwen2_moe(g: Builder, fields: Fields) -> Traced:
    c = Decoder.read(fields, max_position_embeddings=32768, num_key_value_heads=16)
    mixture = Mixture.read(fields, 60, 4, fields.size("moe_intermediate_size", 1408), c.activation)
    feed = qwen_feed(g, fields, c, mixture, fields.size("shared_expert_intermediate_size", 5632))
    window, last = _qwen_window(fields), fields.size("max_window_layers", 28, low=0)
    sliding = sliding_layers(fields, c.layers, lambda index: index % 2 == 0 and index < last)
    windows = [window if each else None for each in sliding]
    biases = fields.get("qkv_bias", bool, True), False, False
    return trace(g, fields, c, windows, biases, feed=feed)


def qwen3_moe(g: Builder, fields: Fields) -> Traced:
    c = Decoder.read(fields, max_position_embeddings=32768, num_key_value_heads=4)
    mixture = Mixture.read(fields, 128, 8, fields.size("moe_intermediate_size", 768), c.activation)
    windows, bias = [_qwen_window(fields)] * c.layers, fields.get("attention_bias", bool, False)
    only(fields, use_qk_norm=True)
    feed = qwen_feed(g, fields, c, mixture)
    return trace(g, fields, c, windows, (bias, bias, False), QKNorm.HEADS, feed=feed)


def glm4_moe(g: Builder, fields: Fields) -> Traced:
    c = Decoder.read(
        fields, max_position_embeddings=131072, num_key_value_heads=8, rms_norm_eps=1e-5
    )
    feed = deepseek_feed(g, fields, c, count=128, size=1408, dense=1)
    qk_norm = QKNorm.HEADS if fields.get("use_qk_norm", bool, False) else None
    biases = fields.get("attention_bias", bool, False), False, False
    traced = trace(g, fields, c, no_windows(fields, c), biases, qk_norm, rotary=0.5, feed=feed)
    return traced._replace(unread=drafting_layers(fields, c))


def deepseek_feed(
    g: Builder, fields: Fields, c: Decoder, count: int, size: int, dense: int, **router: Any
) -> FeedForward:
    """Some dense layers, then routed and shared experts. The arguments are a family's defaults."""
    size = fields.size("moe_intermediate_size", size)
    mixture = Mixture.read(fields, count, 8, size, c.activation, "n_routed_experts")
    routing = sigmoid_routing(fields, mixture, "mlp.gate", **router)
    dense = fields.size("first_k_dense_replace", dense, low=0)
    shared = size * fields.size("n_shared_experts", 1, low=0, high=mixture.count)

    def feed(x: Value, index: int) -> Value:
        if index < dense:
            return mlp(g, x, c.mlp_size, c.activation)
        y = _routed(g, mixture, x, **routing)
        return y + _shared(g, c, x, shared, "mlp.shared_experts") if shared else y

    return feed


def sigmoid_routing(
    fields: Fields, mixture: Mixture, module: str, groups: int = 1, kept: int = 1, scale: float = 1
) -> dict[str, Any]:
    groups = fields.size("n_group", groups)
    kept = fields.size("topk_group", min(kept, groups), high=groups)
    if mixture.count % groups or mixture.top * groups > mixture.count * kept:
        fields.refuse(
            f"{mixture.count} experts do not make {groups} groups, {kept} of which hold a token's "
            f"{mixture.top}"
        )
    return {
        "sigmoid": True,
        "bias": f"{module}.e_score_correction_bias",
        "normalize": fields.get("norm_topk_prob", bool, True),
        "scale": fields.number("routed_scaling_factor", float(scale)),
        "groups": groups,
        "top_groups": kept,
    }


def drafting_layers(fields: Fields, c: Decoder) -> tuple[str, ...]:
    """A checkpoint keeps its MTP head as some more layers."""
    count = fields.size("num_nextn_predict_layers", 1, low=0, high=64)
    return tuple(f"layers.{each}" for each in range(c.layers, c.layers + max(count, 1)))


def only(fields: Fields, **settings: str | int) -> None:
    """Published configs have these keys, though Transformers takes them for granted."""
    for key, value in settings.items():
        if (found := fields.get(key, type(value), value)) != value:
            fields.refuse(f"{key} is {shown(found)}, and Octavo has only {shown(value)} for it")


def _sparse_block(g: Builder, mixture: Mixture, x: Value, index: int, **routing: Any) -> Value:
    routes = mixture.route(g, x, "block_sparse_moe.gate", **routing)
    return mixture.mix(g, x, routes, "block_sparse_moe.experts")


def _routed(g: Builder, mixture: Mixture, x: Value, **routing: Any) -> Value:
    return mixture.mix(g, x, mixture.route(g, x, "mlp.gate", **routing), "mlp.experts")


def _shared(g: Builder, c: Decoder, x: Value, size: int, module: str) -> Value:
    up = [f"{module}.gate_proj", f"{module}.up_proj"]
    return mlp(g, x, size, c.activation, up, f"{module}.down_proj")


def qwen_feed(
    g: Builder,
    fields: Fields,
    c: Decoder,
    mixture: Mixture,
    shared: int = 0,
    normalize: bool = False,
) -> FeedForward:
    normalize = fields.get("norm_topk_prob", bool, normalize)
    dense, step = fields.get("mlp_only_layers", list, []), fields.size("decoder_sparse_step", 1)
    if any(type(each) is not int for each in dense):
        fields.refuse(f"mlp_only_layers must list numbers of layers, not {shown(dense)}")

    def feed(x: Value, index: int) -> Value:
        if index in dense or (index + 1) % step:
            return mlp(g, x, c.mlp_size, c.activation)
        y = _routed(g, mixture, x, normalize=normalize)
        if not shared:
            return y
        gate = g.linear(x, Role.ROUTER, ["mlp.shared_expert_gate"], (1,))
        return y + g.sigmoid_gate(_shared(g, c, x, shared, "mlp.shared_expert"), gate)

    return feed


def _qwen_window(fields: Fields) -> int | None:
    size = fields.size("sliding_window", fields.unless_null("sliding_window", 4096), low=0)
    return size if size and fields.get("use_sliding_window", bool, False) else None
