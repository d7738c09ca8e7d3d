"""BERT and RoBERTa: learned positions and token types, and a layer norm after each sum."""

from functools import partial

from octavo.graph.builder import Builder, Module, Value, cuts
from octavo.models.blocks import MOST_LAYERS, Traced, attend, encoder_spec, mlp, project_qkv
from octavo.spec.errors import shown
from octavo.spec.fields import Fields
from octavo.spec.pooling import PoolingType
from octavo.spec.weights import Role

_QKV = ("attention.self.query", "attention.self.key", "attention.self.value")
_POSITIONS = "embeddings.position_embeddings"


def bert(g: Builder, fields: Fields) -> Traced:
    length = fields.size("max_position_embeddings", 512)
    return _trace(g, fields, fields.size("vocab_size", 30522), _POSITIONS, length)


def roberta(g: Builder, fields: Fields) -> Traced:
    """Its positions start after the padding token's id."""
    skipped = fields.size("pad_token_id", 1, low=0) + 1
    length = fields.size("max_position_embeddings", 512, low=skipped + 1) - skipped
    _, positions = cuts(_POSITIONS, (skipped, length))
    return _trace(g, fields, fields.size("vocab_size", 50265), positions, length)


def _trace(g: Builder, fields: Fields, vocab: int, positions: Module, length: int) -> Traced:
    if (kind := fields.word("position_embedding_type")) not in ("", "absolute"):
        fields.refuse(f"position_embedding_type is {shown(kind)}, and Octavo has only absolute")
    if fields.get("is_decoder", bool, False):
        fields.refuse("is_decoder is true, and Octavo runs this family only as an encoder")
    # They concern the head that it was trained with, or say what always holds.
    fields.skip("tie_word_embeddings", "directionality", *(k for k in fields.raw if "pooler_" in k))
    spec = encoder_spec(fields)
    hidden, inner = spec.width, fields.size("intermediate_size", 3072)
    layers = fields.size("num_hidden_layers", 12, high=MOST_LAYERS)
    activation, types = fields.activation("hidden_act", "gelu"), fields.size("type_vocab_size", 2)
    norm = partial(g.norm, epsilon=fields.number("layer_norm_eps", 1e-12), bias=True)

    x = g.embed("embeddings.word_embeddings", vocab, hidden)
    x += g.embed("embeddings.token_type_embeddings", types, hidden, Role.TOKEN_TYPES)
    x = norm(x + g.embed(positions, length, hidden, Role.POSITIONS), "embeddings.LayerNorm")
    for index in g.layers("encoder.layer", layers):
        qkv = project_qkv(g, x, spec, _QKV, bias=True)
        x += attend(g, qkv, spec, None, hidden, "attention.output.dense", bias=True)
        x = norm(x, "attention.output.LayerNorm")
        x += mlp(g, x, inner, activation, ["intermediate.dense"], "output.dense", False, bias=True)
        if index < layers - 1:
            x = norm(x, "output.LayerNorm")
    # The last layer's norm stands where other families have their final one.
    return Traced(norm(x, f"encoder.layer.{layers - 1}.output.LayerNorm"), length, tied=False)


def classifier(
    first: str, last: str, g: Builder, fields: Fields, x: Value, labels: int, by_token: bool
) -> tuple[Value, PoolingType]:
    """The two families differ only in the names of its modules."""
    if not by_token:
        x = g.tanh(g.linear(x, Role.LINEAR, [first], (x.width,), bias=True))
    module = "classifier" if by_token else last
    return g.linear(x, Role.HEAD, [module], (labels,), bias=True), PoolingType.CLS


bert_classifier = partial(classifier, "pooler.dense", "classifier")
roberta_classifier = partial(classifier, "classifier.dense", "classifier.out_proj")
