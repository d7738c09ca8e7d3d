"""What an engine and its ranks say to each other: typed MessagePack, which can hold no code.

A rank begins with its version as plain text, so that any two releases can tell that they differ.
"""

import struct
import sys
from enum import Enum
from typing import Any, NamedTuple, get_args

from msgspec import Struct, convert, msgpack

from octavo.spec.batch import Batch
from octavo.spec.graph import Graph, Node
from octavo.spec.ops import Op
from octavo.spec.plan import Plan

HEADER = struct.Struct("<Q")  # the length of what follows


class Model(NamedTuple):
    name: str
    revision: str | None
    download_dir: str | None
    dummy: bool
    config_digest: bytes
    token: str | bool | None = None


class Placement(NamedTuple):
    """A rank's share of its machine."""

    cores: tuple[int, ...] = ()  # that it alone uses; none if it must share them
    threads: int = 1
    gpu: int = 0
    visible_gpus: tuple[str, ...] = ()  # if they are not to stay as they are


class Array(NamedTuple):
    """Of float32."""

    shape: tuple[int, ...]
    data: bytes


class Phase(Enum):
    """Of start-up. The values go after "while" in a sentence."""

    GREET = "starting"
    LOAD = "loading its weights"
    MEASURE = "compiling and measuring a step"
    ALLOCATE = "allocating the cache"
    REPORT = "reporting on the cache"
    WARM_UP = "warming up"
    INSPECT = "inspecting a step"


class _Message(Struct, tag=True, array_like=True):
    pass


class Post(_Message):
    """An entry in the store by which ranks find each other. The engine passes it on to all."""

    key: str
    value: bytes


class Hello(_Message):
    pid: int
    machine: str  # tells whose cores are the same
    cores: tuple[tuple[int, ...], ...]  # that it may use, by NUMA node
    gpus: tuple[str, ...]  # that its launcher gave it
    siblings: frozenset[int] = frozenset()  # the cores that are a further thread of another


class Heartbeat(_Message):
    loaded: float  # the share of its weights
    signs: int  # of progress, so far
    phase: Phase | None  # none while it is idle, or serves
    waiting: bool  # for another rank


class Answer(_Message):
    ticket: int
    value: bytes


class Failed(_Message):
    """Goes after the rank's name in a sentence."""

    problem: str


class Command(_Message):
    """Every rank gets every command, in the same order."""

    ticket: int


class Load(Command):
    plan: Plan
    model: Model
    placements: list[Placement]
    nodes: list[str]  # of each rank
    key: bytes  # that ranks show each other


class Measure(Command):
    pass


class Allocate(Command):
    plan: Plan


class Report(Command):
    pass


class Ready(Command):
    patience: float  # the seconds after which a step that gets nowhere is a hang


class Execute(Command):
    batch: Batch
    hold: bool  # until `Collect`, so that the next step can be submitted first
    encodes: bool = False  # the answer has hidden states too


class LoadAdapter(Command):
    slot: int
    factors: dict[str, tuple[Array, Array]]


class ReadCache(Command):
    blocks: list[int]
    slots: list[int]


class WriteCache(Command):
    blocks: dict[int, list[bytes]]  # an item for each rank
    slots: dict[int, list[bytes]]


class TakeFingerprint(Command):
    known: dict[str, bytes]


class Collect(Command):
    """Asks for the answer to the step with the same ticket."""


class Inspect(Command):
    batch: Batch
    heads: bool


_OPS = {each.__name__: each for each in get_args(Op)}


def _plain(value: Any) -> Any:
    if isinstance(value, Graph):
        return [(type(node.op).__name__, *node) for node in value]
    return value.tolist()  # block tables, and NumPy's scalars


def _graph(_: type, plain: Any) -> Graph:
    nodes = convert(plain, list[tuple[str, int, Any, tuple[int, ...], int, int]])
    return Graph(Node._make((id, convert(op, _OPS[kind]), *rest)) for kind, id, op, *rest in nodes)


FROM_RANK = msgpack.Decoder(Hello | Heartbeat | Post | Answer | Failed)
TO_RANK = msgpack.Decoder(
    Post
    | Load
    | Measure
    | Allocate
    | Report
    | Ready
    | Execute
    | Collect
    | Inspect
    | LoadAdapter
    | ReadCache
    | WriteCache
    | TakeFingerprint,
    dec_hook=_graph,
)


def version() -> bytes:
    return str(sys.modules["octavo"].__version__).encode()


def encode(value: Any) -> bytes:
    return msgpack.encode(value, enc_hook=_plain)


def frame(data: bytes) -> bytes:
    return HEADER.pack(len(data)) + data


def take_frame(buffer: bytearray) -> bytearray | None:
    """Removes the first frame, if all of it has come."""
    if len(buffer) < HEADER.size or len(buffer) < (
        end := HEADER.size + HEADER.unpack_from(buffer)[0]
    ):
        return None
    data = buffer[HEADER.size : end]
    del buffer[:end]
    return data
