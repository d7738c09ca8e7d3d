"""Nemotron-H and Nemotron 3: a layer is Mamba-2, attention without RoPE, an MLP or experts."""

from dataclasses import replace
from functools import partial

from octavo.graph.builder import Builder, Value
from octavo.models.blocks import MOST_LAYERS, Decoder, Traced, attend, mlp, project_qkv
from octavo.models.experts import Mixture
from octavo.models.llama import FeedForward
from octavo.models.mixtures import sigmoid_routing
from octavo.models.recurrent import (
    ATTENTION,
    RECURRENT,
    Mamba,
    check_silu,
    check_time_steps,
    layer_kinds,
    read_recurrence,
    read_taps,
)
from octavo.spec.fields import Fields
from octavo.spec.ops import Activate
from octavo.spec.weights import Role

_LETTERS = {"M": RECURRENT, "*": ATTENTION, "-": "mlp", "E": "moe"}
# Published configs have these, and the model has no use for them.
_INERT = (
    "rope_theta",
    "partial_rotary_factor",
    "norm_eps",
    "n_shared_experts",
    "expand",
    "use_mamba_kernels",
)


def nemotron_h(g: Builder, fields: Fields) -> Traced:
    kinds = _kinds(fields)
    c = Decoder.read(
        fields,
        "layer_norm_epsilon",
        "mlp_hidden_act",
        layer_norm_epsilon=1e-5,
        mlp_hidden_act="relu2",
        num_hidden_layers=len(kinds),
        max_position_embeddings=4096,
        num_key_value_heads=8,
        head_dim=fields.size("attention_head_dim", 128),
    )
    recurrence = read_recurrence(
        fields, mamba_num_heads=128, n_groups=8, ssm_state_size=128, mamba_head_dim=64
    )
    biases = fields.get("use_conv_bias", bool, True), fields.get("use_bias", bool, False)
    mamba = Mamba(recurrence, read_taps(fields, "conv_kernel"), *biases, c.epsilon)
    check_silu(fields, "mamba_hidden_act")
    check_time_steps(fields)
    fields.skip(*_INERT)
    sparse = _experts(g, fields, c) if "moe" in kinds else None

    x = g.embed("embeddings", c.vocab_size, c.hidden_size)
    for index in g.layers("layers", len(kinds)):
        y = g.norm(x, "norm", c.epsilon)
        if kinds[index] == RECURRENT:
            x += mamba.mix(g, y, "mixer")
        elif kinds[index] == ATTENTION:
            qkv = project_qkv(g, y, c.spec(), [f"mixer.{each}_proj" for each in "qkv"])
            x += attend(g, qkv, c.spec(), None, c.hidden_size, "mixer.o_proj")
        elif sparse and kinds[index] == "moe":
            x += sparse(y, index)
        else:
            x += _mlp(g, fields, c, y, c.mlp_size, "mixer")
    logits = g.logits(g.norm(x, "norm_f", c.epsilon), c.vocab_size)
    return Traced(logits, c.max_length, c.tied, ("mtp",))


def _kinds(fields: Fields) -> list[str]:
    pattern = [_LETTERS.get(each, each) for each in fields.get("hybrid_override_pattern", str, "")]
    listed = fields.get("layers_block_type", list, [])
    count = fields.size("num_hidden_layers", MOST_LAYERS, high=MOST_LAYERS)
    key = "layers_block_type" if listed or not pattern else "hybrid_override_pattern"
    kinds = (listed or pattern)[:count]
    return layer_kinds(fields.within({key: kinds}), kinds, list(_LETTERS.values()), key)


def _mlp(g: Builder, fields: Fields, c: Decoder, x: Value, size: int, module: str) -> Value:
    modules = [f"{module}.up_proj"], f"{module}.down_proj"
    bias = fields.get("mlp_bias", bool, False)
    return mlp(g, x, size, c.activation, *modules, gated=False, bias=bias)


def _experts(g: Builder, fields: Fields, c: Decoder) -> FeedForward:
    size = fields.size("moe_intermediate_size", 7688)
    mixture = Mixture.read(fields, 8, 2, size, c.activation, "n_routed_experts")
    mixture = replace(mixture, activation=Activate(c.activation, gated=False))
    routing = sigmoid_routing(fields, mixture, "mixer.gate")
    shared = fields.size("moe_shared_expert_intermediate_size", 7688)
    narrow = fields.size("moe_latent_size", None)  # the width that experts work in, if not all
    linear = partial(g.linear, bias=fields.get("mlp_bias", bool, False))

    def feed(x: Value, index: int) -> Value:
        routes = mixture.route(g, x, "mixer.gate", **routing)
        y = linear(x, Role.LINEAR, ["mixer.fc1_latent_proj"], (narrow,)) if narrow else x
        y = mixture.mix(g, y, routes, "mixer.experts")
        y = linear(y, Role.LINEAR, ["mixer.fc2_latent_proj"], (x.width,)) if narrow else y
        return y + _mlp(g, fields, c, x, shared, "mixer.shared_experts")

    return feed
