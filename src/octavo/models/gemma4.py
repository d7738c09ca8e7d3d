"""Gemma 4: heads that differ by layer and, by size, experts beside the MLP, an embedding for each
layer, and layers that share a cache."""

from functools import partial
from typing import Any

from octavo.graph.builder import Builder, Value
from octavo.models.blocks import QKV, Decoder, Traced, mlp, sliding_layers
from octavo.models.experts import Mixture
from octavo.models.gemma import DEFAULTS
from octavo.models.rope import make_rope
from octavo.spec.errors import shown
from octavo.spec.fields import REQUIRED, Fields
from octavo.spec.layers import LayerSpec
from octavo.spec.ops import Rope
from octavo.spec.weights import Role

_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}
_BY_LAYER = {"head_dim", "num_key_value_heads"}
_OF_A_CACHE = ("k_proj", "v_proj", "k_norm")


def gemma4(g: Builder, fields: Fields) -> Traced:
    usual: dict[str, Any] = DEFAULTS | {"num_hidden_layers": 30, "vocab_size": 262144}
    return _Gemma4(g, fields, Decoder.read(fields, **usual, max_position_embeddings=131072)).trace()


class _Gemma4:
    def __init__(self, g: Builder, fields: Fields, c: Decoder) -> None:
        self._g, self._fields, self._c = g, fields, c
        self._norm = partial(g.norm, epsilon=c.epsilon)
        if fields.word("use_bidirectional_attention") == "all":
            fields.refuse(
                "use_bidirectional_attention is all, and Octavo has only causal attention"
            )
        self._sliding = sliding_layers(fields, c.layers, lambda index: (index + 1) % 6 > 0)
        self._sliding[-1] = False
        self._v_is_k = fields.get("attention_k_eq_v", bool, False)
        self._cached = c.layers - fields.size("num_kv_shared_layers", 0, low=0, high=c.layers - 1)
        self._sources = {kind: index for index, kind in enumerate(self._sliding[: self._cached])}
        if self._sources.keys() != set(self._sliding):
            fields.refuse("num_kv_shared_layers leaves some layers no cache of their kind to share")
        self._extra = fields.size("hidden_size_per_layer_input", 256, low=0, high=2**16)

    def trace(self) -> Traced:
        g, c, fields, norm = self._g, self._c, self._fields, self._norm
        widens, mixture = fields.get("use_double_wide_mlp", bool, False), self._mixture()
        tokens = g.embed("embed_tokens", c.vocab_size, c.hidden_size)
        extras = self._embed_for_layers(tokens)
        x = tokens * c.hidden_size**0.5
        for index in g.layers("layers", c.layers):
            x += norm(self._attend(norm(x, "input_layernorm"), index), "post_attention_layernorm")
            size = c.mlp_size * (2 if widens and index >= self._cached else 1)
            y = mlp(g, norm(x, "pre_feedforward_layernorm"), size, c.activation)
            if mixture:
                y = norm(y, "post_feedforward_layernorm_1")
                y += norm(self._mix(mixture, x), "post_feedforward_layernorm_2")
            x += norm(y, "post_feedforward_layernorm")
            if extras:
                x += norm(self._take_in(extras, x), "post_per_layer_input_norm")
            x = g.scale_by_weight(x, "layer_scalar")
        logits = g.logits(norm(x, "norm"), c.vocab_size)
        logits = g.softcap(logits, fields.number("final_logit_softcapping", None))
        readers = range(self._cached, c.layers)
        unread = tuple(f"layers.{i}.self_attn.{each}" for i in readers for each in _OF_A_CACHE)
        return Traced(logits, c.max_length, c.tied, unread)

    def _attend(self, x: Value, index: int) -> Value:
        g, sliding, spec = self._g, self._sliding[index], self._spec(index)
        bias = self._fields.get("attention_bias", bool, False)
        rope, norm = self._rope(sliding, spec.head_size), partial(self._norm, size=spec.head_size)
        count = 1 if index >= self._cached else 2 if self._v_is_k and not sliding else 3
        sections = spec.sections[:count]
        qkv = g.linear(x, Role.QKV, QKV[:count], sections, bias=bias, head_size=spec.head_size)
        q, *kv = g.split(qkv, sections) if count > 1 else [qkv]
        q = g.rope(norm(q, "self_attn.q_norm"), rope)
        if kv:
            k = g.rope(norm(kv[0], "self_attn.k_norm"), rope)
            heads = g.attention((q, k, norm(kv[-1], None)), spec)
        elif spec == self._spec(source := self._sources[sliding]):
            heads = g.shared_attention(q, source)
        else:
            self._fields.refuse(f"layer {index} shares the cache of {source}, but has other heads")
        return g.linear(heads, Role.OUT, ["self_attn.o_proj"], (x.width,), bias=bias)

    def _spec(self, index: int) -> LayerSpec:
        c, fields = self._c, self._fields
        window = fields.size("sliding_window", 512)
        size = fields.size("global_head_dim", 512, high=4096)
        kv_heads = fields.size("num_global_key_value_heads", c.kv_heads)
        if fields.get("per_layer_config", dict, None) is not None:  # as Transformers saves it
            layers = fields.section("per_layer_config")
            own = layers.section(next((k for k in layers.raw if _names(k, index)), ""))
            if unknown := own.raw.keys() - _BY_LAYER:
                fields.refuse(f"per_layer_config sets {shown(min(unknown))}, which cannot vary")
            size = own.size("head_dim", c.head_size, high=4096)
            kv_heads = own.size("num_key_value_heads", c.kv_heads)
        elif self._sliding[index]:
            size, kv_heads = c.head_size, c.kv_heads
        elif not self._v_is_k:
            kv_heads = c.kv_heads
        if c.heads % kv_heads:
            fields.refuse(f"{c.heads} heads do not fit the {kv_heads} KV heads of layer {index}")
        return LayerSpec(c.heads, kv_heads, size, 1.0, window if self._sliding[index] else None)

    def _rope(self, sliding: bool, size: int) -> Rope:
        fields, kind = self._fields, "sliding_attention" if sliding else "full_attention"
        origin = f"the rotary settings in {fields.origin}"
        given = fields.within(fields.get("rope_parameters", dict, _ROPES), origin)
        return make_rope(fields, given.within(given.get(kind, dict)), size, self._c.max_length)[0]

    def _mixture(self) -> Mixture | None:
        fields = self._fields
        if not fields.get("enable_moe_block", bool, False):
            return None
        count, size = fields.size("num_experts"), fields.size("moe_intermediate_size")
        function = self._c.activation
        return Mixture.read(fields, count, REQUIRED, size, function, top_key="top_k_experts")

    def _mix(self, mixture: Mixture, x: Value) -> Value:
        seen = self._norm(x, "router", parameter="scale") * x.width**-0.5
        routes = mixture.route(
            self._g, seen, "router.proj", expert_scales="router.per_expert_scale"
        )
        return mixture.mix(self._g, self._norm(x, "pre_feedforward_layernorm_2"), routes, "experts")

    def _embed_for_layers(self, tokens: Value) -> Value | None:
        g, c, size = self._g, self._c, self._extra
        rows = self._fields.size("vocab_size_per_layer_input", 262144)
        if not size:
            return None
        if rows < c.vocab_size:
            self._fields.refuse("vocab_size_per_layer_input is less than vocab_size")
        own = g.embed("embed_tokens_per_layer", rows, c.layers * size, Role.LAYER_TOKENS)
        # The embedding's scale and this matmul's cancel.
        mixed = g.linear(tokens, Role.LINEAR, ["per_layer_model_projection"], (own.width,))
        return (
            self._norm(mixed, "per_layer_projection_norm", size=size) + own * size**0.5
        ) * 0.5**0.5

    def _take_in(self, extras: Value, x: Value) -> Value:
        g = self._g
        gate = g.linear(x, Role.LINEAR, ["per_layer_input_gate"], (self._extra,))
        gated = g.activate(gate, self._c.activation) * g.layer_share(extras, self._extra)
        return g.linear(gated, Role.LINEAR, ["per_layer_projection"], (x.width,))


def _names(key: str, layer: int) -> bool:
    return (str(key).lstrip("0") or "0") == str(layer)
