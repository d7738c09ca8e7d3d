"""An answer as blocks that open, grow and close: the shape of Responses and Messages."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from octavo.server.common import costs
from octavo.server.common.answer import LIGHT, Context, Json, Streamable, server_sent
from octavo.server.common.reply import Delta, Reply
from octavo.server.common.schemas import Conversation
from octavo.server.core.job import Growth

Kind = Literal["thought", "text", "call"]
Step = Literal["open", "grow", "close"]

_FIRST_CLAIM = 2**16


@dataclass
class Block:
    index: int
    kind: Kind
    id: str = ""  # a call's
    name: str = ""
    data: bytearray = field(default_factory=bytearray)

    @property
    def text(self) -> str:
        return self.data.decode()


class Blocks(list[Block]):
    """Only the last is open."""

    def add(self, delta: Delta) -> Iterator[tuple[Step, Block, str]]:
        for kind, text, call_id, name in _in_order(delta):
            if name or not self or self[-1].kind != kind:
                if self:
                    yield "close", self[-1], ""
                self.append(Block(len(self), kind, call_id, name))
                yield "open", self[-1], ""
            if text:
                self[-1].data += text.encode()
                yield "grow", self[-1], text


def _in_order(delta: Delta) -> Iterator[tuple[Kind, str, str, str]]:
    yield from (("call", call.arguments, "", "") for call in delta.calls[:1] if not call.name)
    if delta.thought:
        yield "thought", delta.thought, "", ""
    done = 0
    for call in delta.calls:
        if call.id and call.name:
            if before := delta.text[done : call.after]:
                yield "text", before, "", ""
            done = call.after
            yield "call", call.arguments, call.id, call.name
    if rest := delta.text[done:]:
        yield "text", rest, "", ""


class BlockAnswer(Streamable):
    """It has one choice. Subclasses put each step in their dialect's words."""

    def __init__(self, context: Context, conversation: Conversation) -> None:
        self.stream = conversation.stream
        self._context = context
        self._name = context.model.name_for(conversation)
        self._reply = Reply(context, conversation)
        self.job = self._reply.job
        self._blocks = Blocks()
        self._finish_reason: str | None = None
        self._stop_reason: int | str | None = None
        self._size = self._repeated = 0  # bytes of the blocks, and of the request in the answer
        self._claim(_FIRST_CLAIM)

    def whole(self, grown: list[Growth]) -> Json:
        for growth in grown:
            for _ in self._steps(growth):
                pass
        return self._finished()

    def events(self, grown: list[Growth], last: bool) -> Iterator[str]:
        return server_sent(self._events(grown), named=True)

    def heavy(self, grown: list[Growth]) -> bool:
        size = sum(len(each.thought) + len(each.text) for each in grown)
        if any(each.first or each.finish_reason for each in grown):
            size += self._repeated
        return size + self._size // 8 > LIGHT  # a block that closes is written again

    @abstractmethod
    def _begin(self) -> Iterator[Json]:
        """The first events of a stream."""

    @abstractmethod
    def _step(self, step: Step, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _end(self) -> Iterator[Json]: ...

    @abstractmethod
    def _finished(self) -> Json:
        """The whole answer."""

    def _events(self, grown: list[Growth]) -> Iterator[Json]:
        for growth in grown:
            if growth.first:
                yield from self._begin()
            for step in self._steps(growth):
                yield from self._step(*step)
            if growth.finish_reason:
                yield from self._end()

    def _steps(self, growth: Growth) -> Iterator[tuple[Step, Block, str]]:
        delta = self._reply.read(growth)
        self._size += len(growth.thought) + len(growth.text)
        size = costs.of_blocks(self._size, len(self._blocks) + 2 * len(delta.calls))
        if size > self._context.claim.size(costs.ANSWER):
            self._claim(size * 5 // 4)
        yield from self._blocks.add(delta)
        self._finish_reason, self._stop_reason = delta.finish_reason, growth.stop_reason
        if delta.finish_reason and self._blocks:
            yield "close", self._blocks[-1], ""

    def _claim(self, size: int) -> None:
        self._context.claim.hold({costs.ANSWER: size})
