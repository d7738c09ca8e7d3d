"""Reads the requests of a batch."""

import codecs
import hashlib
import json
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from octavo.server.common import bodies
from octavo.spec.errors import OctavoError, RequestError
from octavo.spec.files import read_text

_ID_PREFIX = "batch_req_v2_"


class Line(NamedTuple):
    number: int
    id: str  # the same in every run of this request on this model, wherever its line stands
    data: bytes
    custom_id: str | int | None


def read_lines(path: str, model: str) -> list[Line]:
    """Lines stay bytes, so that one in another encoding fails alone."""
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise OctavoError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = read_text(path).encode()
    if _is_array(data):
        raise OctavoError(
            f"{path} is a JSON array. Write one request on each line, with no commas."
        )
    lines = []
    repeats: Counter[str] = Counter()
    for number, line in enumerate(data.splitlines(), 1):
        if line := line.removeprefix(codecs.BOM_UTF8).strip(b" \t\x1a"):
            content, custom_id = _understood(line)
            repeats[first := digest(model, 0, content)] += 1
            line_id = first if repeats[first] == 1 else digest(model, repeats[first], content)
            lines.append(Line(number, _ID_PREFIX + line_id, line, custom_id))
    if not lines:
        raise OctavoError(f"{path} holds no requests. Write one JSON object on each line.")
    return lines


def digest(model: str, number: int, content: bytes) -> str:
    """Output files store it, so it may not change."""
    return hashlib.sha256(f"{model!a} {number} ".encode() + content).hexdigest()[:32]


def _understood(line: bytes) -> tuple[bytes, Any]:
    """A line as it would be after any tool had saved it, and its `custom_id`."""
    try:
        fields = bodies.read_object(line)
        content = json.dumps(fields).encode()
    except (RequestError, RecursionError):
        return line, None
    custom_id = fields.get("custom_id")
    return content, custom_id if isinstance(custom_id, str | int) else None


def _is_array(data: bytes) -> bool:
    try:
        return isinstance(json.loads(data), list)
    except (ValueError, RecursionError):
        return False
