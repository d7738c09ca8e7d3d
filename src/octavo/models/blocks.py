"""What most families have in common: the keys of their configs, and the halves of a layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from octavo.graph.builder import Builder, Module, Value
from octavo.spec.errors import shown
from octavo.spec.fields import REQUIRED, Fields
from octavo.spec.layers import LayerSpec
from octavo.spec.ops import Activation, Rope
from octavo.spec.weights import Role

MOST_LAYERS = 4096
QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
GATE_AND_UP = ("mlp.gate_proj", "mlp.up_proj")

_LAYER_TYPES = ("full_attention", "attention", "sliding_attention")


class Traced(NamedTuple):
    """What a family's function returns."""

    logits: Value  # or an encoder's hidden states
    max_length: int
    tied: bool
    unread: tuple[str, ...] = ()  # modules that a checkpoint may have, to no use


@dataclass(frozen=True)
class Decoder:
    """The settings that families name alike."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    max_length: int
    epsilon: float
    activation: Activation
    tied: bool

    @classmethod
    def read(
        cls,
        fields: Fields,
        epsilon_key: str = "rms_norm_eps",
        activation_key: str = "hidden_act",
        **defaults: Any,
    ) -> "Decoder":
        """`defaults` are those of the family's config in Transformers, by their keys."""

        def size(key: str, **bounds: int) -> int:
            return int(fields.size(key, defaults.get(key, REQUIRED), **bounds))

        hidden, heads = size("hidden_size"), size("num_attention_heads")
        usual = defaults.get("num_key_value_heads", heads)
        one_each = "num_key_value_heads" in fields.raw or heads % usual
        kv_heads = fields.size("num_key_value_heads", heads if one_each else usual)
        head_size = fields.size("head_dim", defaults.get("head_dim", hidden // heads), high=4096)
        if heads % kv_heads or not 0 < head_size <= 4096:
            fields.refuse(f"{heads} heads do not fit {kv_heads} KV heads and hidden_size {hidden}")
        return cls(
            vocab_size=size("vocab_size"),
            hidden_size=hidden,
            mlp_size=size("intermediate_size"),
            layers=size("num_hidden_layers", high=MOST_LAYERS),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            max_length=size("max_position_embeddings"),
            epsilon=fields.number(epsilon_key, defaults.get(epsilon_key, 1e-6)),
            activation=fields.activation(activation_key, defaults.get(activation_key, "silu")),
            tied=fields.get(
                "tie_word_embeddings", bool, defaults.get("tie_word_embeddings", False)
            ),
        )

    def spec(self, window: int | None = None, **changes: Any) -> LayerSpec:
        usual = LayerSpec(self.heads, self.kv_heads, self.head_size, self.head_size**-0.5, window)
        return usual._replace(**changes)


def encoder_spec(fields: Fields) -> LayerSpec:
    hidden, heads = fields.size("hidden_size", 768), fields.size("num_attention_heads", 12)
    if hidden % heads or hidden // heads > 4096:
        fields.refuse(f"{heads} heads do not fit hidden_size {hidden}")
    return LayerSpec(heads, heads, hidden // heads, (hidden // heads) ** -0.5, causal=False)


def sliding_layers(fields: Fields, layers: int, usual: Callable[[int], bool]) -> list[bool]:
    """By `layer_types` or, without it, by the family's `usual` rule for a layer's index."""
    types = fields.get("layer_types", list, [])
    if types and len(types) < layers:
        fields.refuse(f"layer_types has {len(types)} items for {layers} layers")
    if unknown := [each for each in types if each not in _LAYER_TYPES]:
        fields.refuse(f"layer_types has {shown(unknown[0])}, not full or sliding attention")
    return [types[i] == "sliding_attention" if types else usual(i) for i in range(layers)]


def project_qkv(
    g: Builder, x: Value, spec: LayerSpec, modules: Sequence[Module] = QKV, **settings: bool
) -> list[Value]:
    """`settings` are `bias` and `transposed`, here and below."""
    qkv = g.linear(x, Role.QKV, modules, spec.sections, head_size=spec.head_size, **settings)
    return g.split(qkv, spec.sections)


def attend(
    g: Builder,
    qkv: Sequence[Value],
    spec: LayerSpec,
    rope: Rope | None,
    width: int,
    module: str = "self_attn.o_proj",
    sinks: str = "",
    **settings: Any,
) -> Value:
    """RoPE, attention, and the matmul back to the residual stream's `width`."""
    q, k, v = qkv
    heads = g.attention((g.rope(q, rope), g.rope(k, rope), v), spec, sinks)
    return g.linear(heads, Role.OUT, [module], (width,), **settings)


def mlp(
    g: Builder,
    x: Value,
    size: int,
    activation: Activation,
    up: Sequence[str] = GATE_AND_UP,
    down: str = "mlp.down_proj",
    gated: bool = True,
    **settings: Any,
) -> Value:
    wide = g.linear(x, Role.UP, up, (size, size) if gated else (size,), **settings)
    return g.linear(g.activate(wide, activation, gated), Role.DOWN, [down], (x.width,), **settings)
