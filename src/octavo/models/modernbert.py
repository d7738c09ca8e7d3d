"""ModernBERT: an encoder with RoPE, a gated MLP, and windows in most layers."""

from collections.abc import Callable
from functools import partial

from octavo.graph.builder import Builder, Value
from octavo.models.blocks import (
    MOST_LAYERS,
    Traced,
    attend,
    encoder_spec,
    mlp,
    project_qkv,
    sliding_layers,
)
from octavo.models.rope import read_ropes_by_layer
from octavo.spec.errors import shown
from octavo.spec.fields import Fields
from octavo.spec.pooling import PoolingType
from octavo.spec.weights import Role

# Of training, of the heads, or left over from BERT's config.
_IDLE = """initializer_cutoff_factor decoder_bias tie_word_embeddings deterministic_flash_attn
    sparse_prediction sparse_pred_ignore_index reference_compile repad_logits_with_grad
    classifier_pooling classifier_activation classifier_bias layer_norm_eps position_embedding_type
    hidden_act"""


def modernbert(g: Builder, fields: Fields) -> Traced:
    fields.skip(*_IDLE.split())
    full = encoder_spec(fields)
    local = full._replace(window=fields.size("local_attention", 128) // 2 + 1)
    hidden, inner = full.width, fields.size("intermediate_size", 1152)
    layers = fields.size("num_hidden_layers", 22, high=MOST_LAYERS)
    length = fields.size("max_position_embeddings", 8192)
    period = fields.size("global_attn_every_n_layers", 3)
    sliding = sliding_layers(fields, layers, lambda index: index % period > 0)
    theta = fields.number("global_rope_theta", 1.6e5)
    shared = fields.unless_null("local_rope_theta", 1e4) or theta
    if fields.raw.get("rope_scaling"):
        fields.refuse("rope_scaling is set, and this family takes only rope_parameters")
    thetas = theta, fields.number("local_rope_theta", shared)
    ropes = read_ropes_by_layer(fields, full.head_size, length, *thetas)
    activation, norm = fields.activation("hidden_activation", "gelu"), _norm(g, fields)
    bias, mlp_bias = (fields.get(key, bool, False) for key in ("attention_bias", "mlp_bias"))

    x = g.embed("embeddings.tok_embeddings", fields.size("vocab_size", 50368), hidden)
    x = norm(x, "embeddings.norm")
    for index in g.layers("layers", layers):
        spec = local if sliding[index] else full
        qkv = project_qkv(g, norm(x, "attn_norm") if index else x, spec, ["attn.Wqkv"], bias=bias)
        x += attend(g, qkv, spec, ropes[sliding[index]], hidden, "attn.Wo", bias=bias)
        x += mlp(g, norm(x, "mlp_norm"), inner, activation, ["mlp.Wi"], "mlp.Wo", bias=mlp_bias)
    return Traced(norm(x, "final_norm"), length, tied=False)


def classifier(
    g: Builder, fields: Fields, x: Value, labels: int, by_token: bool
) -> tuple[Value, PoolingType]:
    if (kind := fields.word("classifier_pooling") or "cls") not in ("cls", "mean"):
        fields.refuse(f"classifier_pooling is {shown(kind)}, not cls or mean")
    bias = fields.get("classifier_bias", bool, False)
    x = g.linear(x, Role.LINEAR, ["head.dense"], (x.width,), bias=bias)
    x = g.activate(x, fields.activation("classifier_activation", "gelu"))
    x = g.linear(_norm(g, fields)(x, "head.norm"), Role.HEAD, ["classifier"], (labels,), bias=True)
    return x, PoolingType(kind.upper())


def _norm(g: Builder, fields: Fields) -> Callable[[Value, str], Value]:
    bias = fields.get("norm_bias", bool, False)
    return partial(g.norm, epsilon=fields.number("norm_eps", 1e-5), bias=bias, centered=True)
