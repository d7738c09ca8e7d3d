"""What a back end is given for one step, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

from octavo.spec.adapters import Factors
from octavo.spec.formats import KVFormat
from octavo.spec.plan import Plan

NULL_BLOCK = 0  # never handed out: it takes the writes of padding
NO_TOKEN = -1  # drawn from logits that are not finite or that allow nothing
MOST_SNAPSHOTS = 2  # in a segment
INSPECTED_TOKENS = 64  # the most in a batch that is inspected


class Segment(NamedTuple):
    """Consecutive tokens of one sequence."""

    start: int  # the position of the first
    length: int
    block_tables: Sequence[Sequence[int]]  # for each cache group, from position 0


class StateSlots(NamedTuple):
    """Where a segment's recurrent state is. No slot that it writes is another segment's source."""

    source: int = 0  # not read at position 0, where the state is zeros
    target: int = 0
    snapshots: Sequence[tuple[int, int]] = ()  # after so many of its tokens, a copy to that slot


class Penalties(NamedTuple):
    repetition: float  # on the tokens of the prompt and the answer
    presence: float  # on those of the answer
    frequency: float
    tokens: list[int]  # the prompt, then the answer so far. A row's carried token counts too.
    prompt_length: int
    owner: int = 0  # unless 0: the tokens of the same owner only grow, so counts may be kept


class SamplingMetadata(NamedTuple):
    """How to choose a token. The steps apply in the order of the fields."""

    allowed: bytes | None = None  # bit t % 8 of byte t // 8 allows token t
    bias: Sequence[tuple[int, float]] = ()  # added to logits; -inf bans a token
    penalties: Penalties | None = None
    temperature: float = 0.0  # 0 takes the first of the highest logits
    min_p: float = 0.0
    top_k: int = 0  # 0 is off; tokens tied with the last one kept stay too, as for top_p
    top_p: float = 1.0
    uniform: float = 0.0  # in [0, 1): the point on the distribution, in vocabulary order


class LogitsRequest(NamedTuple):
    """A row whose logits are wanted, to score a known token or to draw one."""

    row: int
    target: int | SamplingMetadata
    logprobs: int | None = None  # how many of the likeliest tokens to report; None for no scores


class SamplerOutput(NamedTuple):
    """The scores come from the raw logits, and are zero and empty unless asked for."""

    token: int
    logprob: float
    rank: int
    top: list[tuple[int, float]]  # the likeliest first


NO_OUTPUT = SamplerOutput(NO_TOKEN, 0.0, 0, [])


@dataclass
class Batch:
    """Every write to a layer's cache precedes every read of it, so one segment may read the blocks
    that another fills in the same step."""

    tokens: list[int] = field(default_factory=list)  # a row each, segment after segment
    segments: list[Segment] = field(default_factory=list)
    logits_requests: list[LogitsRequest] = field(default_factory=list)
    # Only if the back end overlaps: (row, index) takes its token from that output of the step that
    # was submitted last, whose handle may not have been called yet. NO_TOKEN counts as token 0.
    carried: list[tuple[int, int]] = field(default_factory=list)
    # For each segment, if the model is recurrent. A lone sequence may leave them out.
    states: list[StateSlots] = field(default_factory=list)
    adapters: list[int] = field(default_factory=list)  # each segment's slot, if any has one
    token_types: list[int] = field(default_factory=list)  # of each row, unless all are 0
    inputs: bytes = b""  # if the graph has an `Input`: its rows, in float32. By default zeros.
    hidden_rows: list[int] = field(default_factory=list)  # for `encode`, in rising order

    @property
    def state_slots(self) -> list[StateSlots]:
        return self.states or [StateSlots()] * len(self.segments)


class Encoded(NamedTuple):
    sampled: list[SamplerOutput]
    hidden: Any  # a NumPy array of float32, [hidden rows, width], which the caller may keep


class Inspection(NamedTuple):
    """NumPy arrays of float32."""

    logits: Any  # [logits requests, vocabulary]
    # If asked for, an item for each attention: [tokens, -1, unit] holds the sections of its spec
    # after QK-norm and RoPE, before any scale, Hadamard transform or rounding.
    heads: list[Any]


class CacheReport(NamedTuple):
    """Read off the allocated cache, not the plan."""

    format: KVFormat
    blocks: int  # with the null block
    bytes: int  # with the recurrent states


class Backend(Protocol):
    """A back end's module has `create(plan, rank)`, whose result also has `load(table, read)`."""

    description: str  # what runs the model, for the log
    overlaps: bool  # whether to submit a step while the one before it runs

    def measure(self) -> int | None:
        """Before `allocate`: all that the worst step takes of the device beside the weights and
        the cache. None where the plan needs no measurement."""

    def allocate(self, plan: Plan) -> None:
        """Makes an empty cache, in place of any other. The plan may differ from the one that the
        back end was created with in its cache's format, scales and size."""

    def submit(self, batch: Batch) -> Callable[[], list[SamplerOutput]]:
        """Starts a step. The handle waits for it, and returns an item for each logits request.

        The batch's lists may change once this returns. Steps run in the order of submission.
        """

    def encode(self, batch: Batch) -> Callable[[], Encoded]:
        """As `submit`, but it also gives hidden states. A model without a head has only this."""

    def load_adapter(self, slot: int, factors: Mapping[str, Factors]) -> None:
        """For the steps that are submitted after it. The factors are the whole model's, and the
        sites that they lack add nothing. `allocate` leaves the slots as they are."""

    def inspect(self, batch: Batch, heads: bool = False) -> Inspection:
        """Runs a small step at once, and shows its insides. The requests' targets are not used."""

    def read_cache(self, blocks: Sequence[int], slots: Sequence[int]) -> Callable[[], list[bytes]]:
        """Copies blocks, and then recurrent states, as they lie after the steps submitted so far.
        The handle waits for that. Later steps and writes do not affect what it gives."""

    def write_cache(self, blocks: Mapping[int, bytes], slots: Mapping[int, bytes]) -> None:
        """Puts such copies back, anywhere, after the earlier steps and before the later ones. They
        may be from another process, whose cache had another size."""

    def cache_report(self) -> CacheReport: ...


@runtime_checkable
class Remote(Protocol):
    """A back end that runs in other processes. Once one fails, its calls raise `RankError`."""

    def ready(self) -> None:
        """Ends start-up, during which a rank may be silent for longer."""

    def on_failure(self, callback: Callable[[], None]) -> None:
        """The call may come from any thread, also while no step runs."""

    def check(self) -> None:
        """Raises if it has failed."""

    def close(self) -> None:
        """Returns once the processes have ended."""
