"""Heads for multi-token prediction: one more of a model's layers, on its last hidden state and the
token that came of it. The family's own function traces it, on a builder that renames."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from octavo import models
from octavo.graph.builder import Builder, Module, Value
from octavo.spec import ops
from octavo.spec.config import ModelConfig
from octavo.spec.errors import OctavoError
from octavo.spec.weights import Role

_MOST_HEADS = 64  # of which the first drafts every token


class _Head(NamedTuple):
    """The names of its modules. {} is the count of the model's own layers."""

    count_key: str  # in config.json
    layers: tuple[str, ...]
    token_norm: str
    hidden_norm: str
    projection: str
    norm: str


def _within(key: str, layers: tuple[str, ...], norm: str) -> _Head:
    first = (f"{layers[0]}.{each}" for each in ("enorm", "hnorm", "eh_proj"))
    return _Head(key, layers, *first, f"{layers[-1]}.{norm}")  # type: ignore[call-arg]


_DEEPSEEK = _within("num_nextn_predict_layers", ("layers.{}",), "shared_head.norm")
_NEMOTRON = _within("num_nextn_predict_layers", ("mtp.layers.0", "mtp.layers.1"), "final_layernorm")
_QWEN = _Head(
    "mtp_num_hidden_layers",
    ("mtp.layers.0",),
    *("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"),
)
_HEADS = {
    "DeepseekV3": _DEEPSEEK,
    "Glm4Moe": _DEEPSEEK,
    "KimiK25": _DEEPSEEK,
    "NemotronH": _NEMOTRON,
    "Qwen3Next": _QWEN,
    "Qwen3_5": _QWEN,
    "Qwen3_5Moe": _QWEN,
}


def read_head(raw: Mapping[str, Any], model: str, length: int | None) -> ModelConfig:
    whole = models.read_config(raw, model, length)
    head = _HEADS.get(whole.architecture.partition("For")[0])
    text = raw.get("text_config") or raw
    if not head or text.get(head.count_key, head is not _NEMOTRON) in (0, None):
        raise OctavoError(
            f'{model} has no MTP head that Octavo can read. Use the method "suffix" or '
            '"draft_model".'
        )
    config = models.read_config(raw, model, length, builder=_HeadBuilder(head, whole))
    own = tuple(each.format(whole.layers) for each in head.layers)
    # The model's own layers and last norm, further heads, and copies of the table and the head.
    unread = [_last_norm(whole).weight.name.removesuffix(".weight")]
    indices = range(whole.layers + _MOST_HEADS)
    unread += (f"{base}layers.{index}" for base in ("", "mtp.") for index in indices)
    unread += (f"{own[0]}.{each}" for each in ("embed_tokens", "shared_head.head"))
    unread += set(whole.naming.unread) - {"mtp"}
    naming = whole.naming._replace(unread=tuple(sorted(set(unread) - set(own))))
    return replace(config, naming=naming, warnings=())


def _last_norm(config: ModelConfig) -> ops.Norm:
    return [node.op for node in config.graph if isinstance(node.op, ops.Norm)][-1]


class _HeadBuilder(Builder):
    def __init__(self, head: _Head, whole: ModelConfig) -> None:
        super().__init__()
        self._head, self._count, self._last_norm = head, whole.layers, _last_norm(whole)
        # It is like the last layer with attention and, if that has no MLP, the last with experts.
        experts = [node.layer for node in whole.graph if isinstance(node.op, ops.Experts)]
        self._like = [max(whole.specs), *experts[-1:]][: len(head.layers)]

    def embed(self, module: Module, rows: int, width: int, role: Role = Role.TOKENS) -> Value:
        head, epsilon, offset = self._head, self._last_norm.epsilon, self._last_norm.weight.offset
        tokens, hidden = super().embed(module, rows, width, role), self.input(width)
        both = (
            super(_HeadBuilder, self).norm(x, name.format(self._count), epsilon, offset=offset)
            for x, name in ((tokens, head.token_norm), (hidden, head.hidden_norm))
        )
        module = head.projection.format(self._count)
        return self.linear(self.concat(*both), Role.LINEAR, [module], (width,))

    def layers(self, prefix: str, count: int) -> Iterator[int]:
        for at in super().layers(prefix, len(self._like)):
            self._prefix = self._head.layers[at].format(self._count) + "."
            yield self._like[at]

    def norm(self, x: Value, module: str | None, *others: Any, **settings: Any) -> Value:
        module = module if self._prefix else self._head.norm.format(self._count)
        return super().norm(x, module, *others, **settings)
