"""Makes an embedder or a classifier of any family: its graph loses the head, and gets a pooler."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from octavo.graph.builder import Builder, Value
from octavo.models.registry import Classifier
from octavo.quantization.config import TENSOR_NAMES
from octavo.spec import ops
from octavo.spec.config import ModelConfig
from octavo.spec.errors import shown
from octavo.spec.fields import Fields
from octavo.spec.graph import Graph
from octavo.spec.ops import Activation
from octavo.spec.pooling import (
    CLASSIFY,
    EMBED,
    TOKEN_CLASSIFY,
    TOKEN_EMBED,
    Pooler,
    PoolingType,
    Verdict,
)
from octavo.spec.weights import Role

_Op = TypeVar("_Op", ops.Embed, ops.Matmul)

_MOST_LABELS = 2**20
_FUNCTIONS = {"GELU": Activation.GELU, "ReLU": Activation.RELU, "SiLU": Activation.SILU}
_TINY = 1e-24  # keeps a row of zeros from being divided by its length


class Stage(NamedTuple):
    """One of sentence-transformers' modules, after its pooling."""

    kind: str  # Dense, LayerNorm or Normalize
    folder: str
    fields: Fields


@dataclass(frozen=True)
class Recipe:
    """What is known of a pooler beside config.json. None leaves a choice to that."""

    task: str = EMBED  # or CLASSIFY or TOKEN_CLASSIFY
    type: PoolingType | None = None  # with one, `stages` are the whole head
    stages: tuple[Stage, ...] = ()
    verdict: Verdict | None = None
    activation: str | None = None  # a cross-encoder's, as the name of a class in torch
    kept: int | None = None  # of an embedding's values, after all stages
    length: int | None = None  # that it was trained for
    lower_case: bool = False
    prompt: str = ""
    templated: bool = False
    template_kwargs: dict[str, Any] = field(default_factory=dict)


def with_pooler(
    config: ModelConfig, fields: Fields, classifier: Classifier | None, recipe: Recipe
) -> ModelConfig:
    body = _without_head(config)
    if recipe.verdict:
        pooler = _by_verdict(config, fields, recipe.verdict)
    elif recipe.task == EMBED or recipe.type:
        pooler = _by_stages(config, body.output.width, recipe)
    else:
        g, by_token = Builder(), recipe.task == TOKEN_CLASSIFY
        x = g.input(body.output.width)
        x, type = (classifier or _score)(g, fields, x, _count(fields), by_token)
        pooler = Pooler(PoolingType.ALL if by_token else type, (recipe.task,), x.width, g.head(x))
    if recipe.task != EMBED:
        pooler = _with_classes(pooler, fields, recipe)
    pooler = replace(
        pooler,
        separates=config.encoder,
        lower_case=recipe.lower_case,
        prompt=recipe.prompt,
        templated=recipe.templated,
        template_kwargs=recipe.template_kwargs,
    )
    return replace(config, graph=body, tied=False, pooler=pooler)


def _score(
    g: Builder, fields: Fields, x: Value, labels: int, by_token: bool
) -> tuple[Value, PoolingType]:
    """A decoder's classifier."""
    bias = by_token and fields.get("token_classification_bias", bool, True)
    return g.linear(x, Role.HEAD, ["score"], (labels,), bias=bias), PoolingType.LAST


def _without_head(config: ModelConfig) -> Graph:
    if not (head := config.graph.head):
        return config.graph
    table, *rest = config.graph.cut(head.id)[0].nodes
    if config.tied and isinstance(table.op, ops.Embed) and isinstance(head.op, ops.Matmul):
        table = table._replace(op=_also_as(table.op, head.op.weight.parts[0].source))
    return Graph((table, *rest))


def _also_as(op: _Op, alias: str, source: str = "") -> _Op:
    """A checkpoint may keep a tied table under either name."""
    [part] = op.weight.parts
    part = part._replace(source=source or part.source, aliases=(alias,) * (not source))
    return replace(op, weight=replace(op.weight, parts=(part,)))


def _by_verdict(config: ModelConfig, fields: Fields, verdict: Verdict) -> Pooler:
    """The head is the decoder's own, with whatever scales or caps its logits."""
    graph, head = config.graph, config.graph.head
    if head is None or not isinstance(head.op, ops.Matmul):
        fields.refuse("only a decoder can classify by the logits of tokens")
    if (most := max(verdict.tokens)) >= config.vocab_size:
        fields.refuse(f"vocab_size is {config.vocab_size}, and token {most} is to be scored")
    rest = graph.cut(head.id)[1].nodes[1:]
    if config.tied:
        table, names = graph.weights[0].parts[0].source, fields.get(TENSOR_NAMES, list, [])
        alone = names and not any("lm_head." in str(name) for name in names)  # and maybe packed
        head = head._replace(op=_also_as(head.op, table, table if alone else ""))
    hidden = graph[head.inputs[0]]
    nodes = hidden._replace(op=ops.Input(hidden.width), inputs=()), head, *rest
    width = 1 if verdict.contrast else len(verdict.tokens)
    return Pooler(PoolingType.LAST, (CLASSIFY,), width, Graph(nodes), verdict=verdict)


def _by_stages(config: ModelConfig, width: int, recipe: Recipe) -> Pooler:
    g, stages = Builder(), recipe.stages
    x = first = g.input(width)
    # At the end, normalizing is the activation, which a request may turn off.
    normalizes = bool(stages) and stages[-1].kind == "Normalize" and not recipe.kept
    normalizes &= recipe.task == EMBED
    for stage in stages[: len(stages) - normalizes]:
        x = _stage(g, x, stage)
    if recipe.kept and recipe.kept < x.width:
        x, _ = g.split(x, (recipe.kept, x.width - recipe.kept))
    return Pooler(
        recipe.type or (PoolingType.MEAN if config.encoder else PoolingType.LAST),
        (EMBED, TOKEN_EMBED) if recipe.task == EMBED else (CLASSIFY,),
        x.width,
        None if x is first else g.head(x),
        use_activation=normalizes if recipe.type else not config.encoder,
        folders=tuple(stage.folder for stage in stages if stage.kind != "Normalize"),
    )


def _stage(g: Builder, x: Value, stage: Stage) -> Value:
    kind, folder, fields = stage
    if kind == "Normalize":
        return g.norm(x, None, _TINY) * x.width**-0.5
    key = "in_features" if kind == "Dense" else "dimension"
    if fields.size(key) != x.width:
        fields.refuse(f"{key} must be {x.width}, the width of what comes before")
    if kind == "LayerNorm":
        return g.norm(x, f"{folder}.norm", 1e-5, bias=True)
    width, bias = fields.size("out_features", high=2**16), fields.get("bias", bool, True)
    y = g.linear(x, Role.LINEAR, [f"{folder}.linear"], (width,), bias=bias)
    path = fields.get("activation_function", str, "torch.nn.Tanh")
    function = _class(fields, path, "Tanh", *_FUNCTIONS)
    if function != "Identity":
        y = g.tanh(y) if function == "Tanh" else g.activate(y, _FUNCTIONS[function])
    if not fields.get("use_residual", bool, False):
        return y
    if x.width != width:
        x = g.linear(x, Role.LINEAR, [f"{folder}.residual"], (width,))
    return y + x


def _class(fields: Fields, path: str, *others: str) -> str:
    """Of an activation in torch."""
    known, name = ("Identity", *others), path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in known:
        fields.refuse(f"the activation {shown(path)} is not torch's {', '.join(known)}")
    return name


def _count(fields: Fields) -> int:
    """Of labels."""
    return len(fields.get("id2label", dict, {})) or fields.size("num_labels", 2, high=_MOST_LABELS)


def _with_classes(pooler: Pooler, fields: Fields, recipe: Recipe) -> Pooler:
    named = {str(index): str(name) for index, name in fields.get("id2label", dict, {}).items()}
    named = named if len(named) == pooler.width else {}
    labels = tuple(named.get(str(index), f"LABEL_{index}") for index in range(pooler.width))
    problem = fields.word("problem_type")
    function = "Sigmoid" if problem == "multi-label-classification" else "Softmax"
    function = "Identity" if problem == "regression" else function
    path = (
        recipe.activation
        or fields.section("sentence_transformers").get("activation_fn", str, None)
        or fields.get("sbert_ce_default_activation_function", str, None)
    )
    function = _class(fields, path, "Sigmoid", "Softmax") if path else function
    sigmoid = function == "Sigmoid" or pooler.width == 1
    return replace(pooler, labels=labels, sigmoid=sigmoid, use_activation=function != "Identity")
