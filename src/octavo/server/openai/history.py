"""Finds the stored responses and items that a request names."""

import json
import re

from octavo.server.common import costs
from octavo.server.common.answer import Context, Json
from octavo.server.common.transcript import Transcript
from octavo.server.core import limits
from octavo.server.core.errors import ApiError
from octavo.server.core.store import Store, Stored
from octavo.server.openai.items import ITEM, Reference, ResponsesBody, transcribe
from octavo.spec.errors import RequestError, shown

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_([0-9]{1,9})")
_PART = "previous_response_id"


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def find(store: Store, owner: int, name: str, param: str | None, delete: bool = False) -> Stored:
    if stored := store.get(owner, name, delete):
        return stored
    why = "It was not stored, or has been dropped" if store.size else "This server stores none"
    raise ApiError(404, f"there is no response {shown(name)}. {why}: send its items again.", param)


def recall(store: Store, owner: int, body: ResponsesBody) -> list[bytes]:
    """The JSON of the earlier messages, and of each item that the input refers to."""
    previous = body.previous_response_id
    found = [find(store, owner, previous, _PART).history if previous else b"[]"]
    for item in body.items:
        if isinstance(item, Reference):
            named = _ITEM_ID.fullmatch(item.id)
            stored = store.get(owner, f"resp_{named[1]}") if named else None
            if not (named and stored and int(named[2]) < len(stored.items)):
                raise ApiError(404, f"there is no item {shown(item.id)}. Send it whole.", "input")
            found.append(stored.items[int(named[2])])
    if sum(map(len, found)) > limits.BODY_BYTES:
        raise RequestError(
            f"the stored part of the conversation has over {limits.BODY_BYTES} bytes. Send its "
            "latest items instead.",
            _PART if previous else "input",
        )
    return found


def messages(context: Context, body: ResponsesBody) -> list[Json]:
    """All of the conversation but its instructions."""
    earlier, *referred = found = recall(context.store, context.trace.owner, body)
    if referred or body.previous_response_id:
        context.claim.hold({_PART: (text := costs.of_text(data := b"".join(found)))})
        context.claim.hold({_PART: text + costs.of_values(data)})
    transcript, stored = Transcript(json.loads(earlier)), iter(referred)
    for item in body.items:
        whole = ITEM.validate_json(next(stored)) if isinstance(item, Reference) else item
        transcribe(whole, transcript)
    return transcript.messages()
