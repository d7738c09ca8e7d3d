"""The operations that models are made of. Each takes and gives rows of float32, one for each token.

`backends/reference/ops.py` defines what a family can trace. The passes in `graph/` add the rest.
"""

from dataclasses import dataclass
from enum import Enum

from octavo.spec.adapters import Lora
from octavo.spec.layers import LayerSpec, RecurrenceSpec
from octavo.spec.weights import Weight

MOST_EXPERTS = 1024
MOST_CHOSEN = 32  # experts, for a token
QUICK_GELU_SLOPE = 1.702
L2_EPSILON = 1e-6  # of the delta rule's queries and keys


class Activation(Enum):
    SILU = "silu"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    QUICK_GELU = "quick_gelu"  # x * sigmoid(QUICK_GELU_SLOPE * x)
    RELU = "relu"
    RELU2 = "relu2"  # its square


@dataclass(frozen=True)
class Embed:
    """Looks up each token or, in a table of those, its position or its type."""

    weight: Weight
    lora: Lora | None = None


@dataclass(frozen=True)
class Input:
    """The rows that the batch brings: another model's hidden states."""

    width: int


@dataclass(frozen=True)
class Norm:
    """RMS norm or, with a bias, layer norm, of each `weight.rows` columns apart.

    If ranks share a row, a second input has its mean square.
    """

    weight: Weight
    bias: Weight | None
    epsilon: float


@dataclass(frozen=True)
class Activate:
    """With a `limit`, which only experts have, the first half is cut off above it, and the second
    is clipped to ±limit and then raised by 1."""

    function: Activation
    gated: bool  # the first half goes through the function, and multiplies the second
    limit: float | None = None


@dataclass(frozen=True)
class Matmul:
    """Fused, it may end in an activation, or add to a second input in place.

    If ranks share the weight's columns, only the first adds the bias and that input. Each adds its
    share of a row's adapter, which comes before the activation.
    """

    weight: Weight
    bias: Weight | None
    activation: Activate | None = None
    lora: Lora | None = None


@dataclass(frozen=True)
class HeadMatmul:
    """Multiplies each head by its own rows of the weight or, if `transposed`, by their transpose.

    Latent attention takes its queries into the latent's space so, and its results out of it.
    """

    weight: Weight
    transposed: bool


@dataclass(frozen=True)
class Route:
    """Takes a logit for each expert, and gives the numbers of the `top` best, then their weights.

    Scores are the logits' softmax or sigmoid. The best have the highest score plus `bias`, and the
    first wins a tie. With `groups`, only the `top_groups` whose two best add up to most take part.
    A weight is a score, over the sum of the chosen ones if `normalize`, times the scales.
    """

    top: int
    sigmoid: bool = False
    normalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    bias: Weight | None = None
    expert_scales: Weight | None = None


@dataclass(frozen=True)
class Experts:
    """Takes rows and their routes. Gives the weighted sum of the chosen experts' MLPs.

    Ranks share each expert as they do an MLP, and only the first adds `down_bias`.
    """

    up: Weight
    up_bias: Weight | None
    activation: Activate
    down: Weight
    down_bias: Weight | None
    top: int


@dataclass(frozen=True)
class Rope:
    """In each head, pair i of channels rotates by position * frequencies[i], and grows by `scale`.

    The pairs are neighbours if `interleaved`, and else `len(frequencies)` apart. Channels past
    the pairs stay as they are.
    """

    head_size: int
    frequencies: tuple[float, ...]
    scale: float = 1.0
    interleaved: bool = False

    @property
    def pairs(self) -> tuple[slice, slice]:
        """The first channel of each, and the second."""
        end = 2 * (count := len(self.frequencies))
        halves = slice(0, count), slice(count, end)
        return (slice(0, end, 2), slice(1, end, 2)) if self.interleaved else halves


@dataclass(frozen=True)
class Attention:
    """Takes Q, K and V side by side, writes K and V to the layer's cache, and attends to it.

    With a `source`, it takes Q alone and attends to that earlier layer's cache.
    Fused, it first applies QK-norm to each head, and then RoPE.
    """

    spec: LayerSpec
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    rope: Rope | None = None
    sinks: Weight | None = None  # for each head, a score that joins the softmax and has no value
    source: int | None = None

    @property
    def norm_weights(self) -> list[Weight | None]:
        return [each.weight if each else None for each in (self.q_norm, self.k_norm)]


@dataclass(frozen=True)
class Convolution:
    """Causal, and of each channel alone. A channel's last tap takes the token's own value."""

    weight: Weight
    bias: Weight | None
    silu: bool


@dataclass(frozen=True)
class Recurrence:
    """Takes Q, K and V side by side, and gates. For each token and head, with a state S:

        dt = softplus(gate + dt_bias)
        S = S * exp(-dt * exp(a_log))
        S = S + u k^T, and the result is S q

    With `skip`, it is Mamba-2: u = dt * v, and skip * v is added to the result. Without, it is the
    gated delta rule: u = sigmoid(second gate) * (v - S k), where k has length 1 and q has length
    key_size^-0.5. The second gates follow the first ones.
    """

    spec: RecurrenceSpec
    a_log: Weight
    dt_bias: Weight
    skip: Weight | None


@dataclass(frozen=True)
class Add:
    pass


@dataclass(frozen=True)
class Mul:
    pass


@dataclass(frozen=True)
class Scale:
    factor: float


@dataclass(frozen=True)
class ScaleByWeight:
    weight: Weight  # of one value, or of one for each column


@dataclass(frozen=True)
class SigmoidGate:
    """Multiplies by the sigmoid of a second input, which may have a single value for each row."""


@dataclass(frozen=True)
class ScaleByPosition:
    """By 1 + beta * ln(1 + position // period)."""

    beta: float
    period: int


@dataclass(frozen=True)
class Softcap:
    """cap * tanh(x / cap)"""

    cap: float


@dataclass(frozen=True)
class Slice:
    """One of the sections of a row."""

    sections: tuple[int, ...]
    index: int

    @property
    def columns(self) -> slice:
        return slice(sum(self.sections[: self.index]), sum(self.sections[: self.index + 1]))


@dataclass(frozen=True)
class Concat:
    pass


@dataclass(frozen=True)
class MeanSquare:
    share: float  # of the whole row that this rank has


@dataclass(frozen=True)
class AllReduce:
    """Sums over the tensor group, in place."""


@dataclass(frozen=True)
class AllGather:
    """Joins the tensor group's columns, and cuts off their padding."""


@dataclass(frozen=True)
class Receive:
    """The residual stream from the stage before."""


@dataclass(frozen=True)
class Select:
    """Keeps the rows whose logits or hidden states are wanted."""


@dataclass(frozen=True)
class Convert:
    """The same values, in the other of a back end's two layouts."""


Op = (
    Embed
    | Input
    | Norm
    | Activate
    | Matmul
    | HeadMatmul
    | Route
    | Experts
    | Rope
    | Attention
    | Convolution
    | Recurrence
    | Add
    | Mul
    | Scale
    | ScaleByWeight
    | SigmoidGate
    | ScaleByPosition
    | Softcap
    | Slice
    | Concat
    | MeanSquare
    | AllReduce
    | AllGather
    | Receive
    | Select
    | Convert
)
# These read the batch.
NEED_EVERY_ROW = (Embed, Input, Rope, Attention, Convolution, Recurrence, ScaleByPosition, Receive)


def weights_of(op: Op) -> list[Weight]:
    own = [each for each in vars(op).values() if isinstance(each, Weight)]
    return [*filter(None, op.norm_weights), *own] if isinstance(op, Attention) else own


def multiplications(op: Op) -> int:
    """Of weights, for one token."""
    each = sum(weight.rows * (weight.columns or 0) for weight in weights_of(op))
    return each * (op.top if isinstance(op, Experts) else isinstance(op, Matmul | HeadMatmul))


def width_of(op: Op, inputs: list[int]) -> int:
    """Of what a family can trace."""
    match op:
        case Embed(weight):
            return weight.columns or 0
        case Input(width):
            return width
        case Matmul(weight):
            return weight.rows
        case HeadMatmul(weight, transposed):
            return weight.heads * (weight.columns or 0) if transposed else weight.rows
        case Route(top):
            return 2 * top
        case Activate(gated=True):
            return inputs[0] // 2
        case Attention(spec):
            return spec.width
        case Recurrence(spec):
            return spec.sections[2]
        case Slice(sections, index):
            return sections[index]
        case Concat():
            return sum(inputs)
    return inputs[0]
