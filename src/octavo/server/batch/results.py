"""The output file of a batch, which is only appended to until every line has its result."""

import codecs
import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from octavo.console import log
from octavo.server.batch.requests import Line, digest
from octavo.server.batch.settings import Settings, changed_flags, encode_note, read_note, stamp
from octavo.spec.errors import OctavoError
from octavo.spec.files import replace_file

_FARTHEST_MOVE = 2000  # in lines, for a result whose id holds its line's number
_MOST_MISSES = 200


class _Stored(NamedTuple):
    id: str  # its line's
    stamp: str  # of its settings; the first version of ids has none
    custom_id: Any
    failed: bool
    text: bytes


class Results:
    """A result is in the file as soon as it is finished. A note beside it marks it unfinished."""

    def __init__(self, path: str, lines: list[Line], settings: Settings) -> None:
        self._regular = os.path.isfile(path) or not os.path.exists(path)  # not a pipe or terminal
        self._path = Path(path).resolve() if self._regular else Path(path)
        self._note = self._path.with_name(self._path.name + ".resume")
        self._ids = [line.id for line in lines]
        self._settings, self._stamp = settings, stamp(settings)
        self._runs = read_note(self._note)
        with self._writing():
            data = self._path.read_bytes() if self._path.is_file() else b""
        stored = list(filter(None, map(_parse, data.splitlines())))
        self._unfinished = bool(stored) and self._note.exists()
        kept = {}
        if self._unfinished or not _is_whole(stored, lines, settings["model"]):
            kept = _match([each for each in stored if not each.failed], lines, settings["model"])
        self.done = {line_id: each.text for line_id, each in kept.items()}
        self._other_stamps = [each.stamp for each in kept.values() if each.stamp != self._stamp]
        self.failed = 0
        self._has_answers = any(not each.failed for each in stored)
        # What was cut off is dropped. A whole last line may lack its end.
        tail = data.rpartition(b"\n")[2]
        self._line_end = b"\n" if _parse(tail) else b""
        self._length = len(data) - (0 if self._line_end else len(tail))

    def announce(self) -> None:
        """Says what will be kept, while there is still time to stop."""
        if self.done:
            log.info("Resuming: %s has %d of the results", self._path, len(self.done))
        if stamps := set(self._other_stamps):
            runs = [run for run in self._runs if stamp(run) in stamps]
            flags = ", ".join(changed_flags(runs, self._settings))
            log.warning(
                "The settings %s changed since %d of the answers%s. Those are kept beside the new "
                "ones; to answer all alike, delete %s",
                "have" if any(stamps) else "may have",
                len(self._other_stamps),
                f" ({flags})" if flags else "",
                self._path,
            )

    def start(self) -> None:
        if not self._regular:
            return
        with self._writing():
            if not self.done:
                self._start_afresh()
            os.truncate(self._path, self._length)
            if self._settings not in self._runs:
                _replace(self._note, encode_note([*self._runs, self._settings]))

    def add(self, line: Line, status: int, body: dict[str, Any]) -> None:
        result_id = f"{line.id}-{self._stamp}"
        response = {"status_code": status, "request_id": result_id, "body": body}
        result = {"id": result_id, "custom_id": line.custom_id, "response": response}
        text = json.dumps(result | {"error": body.get("error")}).encode() + b"\n"
        with self._writing():
            try:
                with self._path.open("ab") as file:
                    file.write(self._line_end + text)
            except OSError:
                with suppress(OSError):
                    os.truncate(self._path, self._length)  # leaves no half of a line
                raise
        self._length += len(self._line_end + text)
        self._line_end = b""
        self.done[line.id] = text
        self.failed += bool(body.get("error"))

    def finish(self) -> None:
        """Leaves a result for each line, in the order of the input."""
        if self._regular:
            with self._writing():
                ordered = b"".join(self.done[each] for each in self._ids)
                if ordered != self._path.read_bytes():
                    _replace(self._path, ordered)
                self._note.unlink(missing_ok=True)

    def _start_afresh(self) -> None:
        if self._unfinished and self._has_answers:
            names = (Path(f"{self._path}.{number}") for number in itertools.count(1))
            aside = self._path.rename(next(name for name in names if not name.exists()))
            self._note.rename(f"{aside}.resume")
            log.warning(
                "The model or every request has changed. The unfinished results are now in %s",
                aside,
            )
        elif self._has_answers:
            log.info("Overwriting %s", self._path)
        self._path.touch()
        self._runs, self._length, self._line_end = [], 0, b""

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            fix = " Fix that and run the command again: finished results are kept."
            raise OctavoError(
                f"cannot write {self._path}: {error.strerror}.{fix if self._regular else ''}"
            ) from None


def _parse(text: bytes) -> _Stored | None:
    text = text.removeprefix(codecs.BOM_UTF8).strip()
    try:
        result = json.loads(text)
        line_id, _, suffix = str(result["id"]).partition("-")
        return _Stored(line_id, suffix, result["custom_id"], bool(result["error"]), text + b"\n")
    except (ValueError, LookupError, TypeError, RecursionError):  # cut off, or not ours
        return None


def _is_whole(stored: list[_Stored], lines: list[Line], model: str) -> bool:
    """Whether a run on these very lines got to its end. Such a run is done again."""
    return len(stored) == len(lines) and all(
        each.id in (line.id, _first_id(model, line.number, line))
        for each, line in zip(stored, lines, strict=True)
    )


def _match(stored: list[_Stored], lines: list[Line], model: str) -> dict[str, _Stored]:
    """The results that belong to these lines, by the lines' ids.

    The first version of ids also hashed the line's number, which is looked for nearby.
    """
    ids = {line.id for line in lines}
    by_custom_id = {repr(line.custom_id): line for line in reversed(lines)}
    found, shift, misses = {}, 0, 0
    for each in stored:
        line = by_custom_id.get(repr(each.custom_id))
        if each.id in ids:
            found[each.id] = each
        elif line and not each.stamp:
            reach = _FARTHEST_MOVE if misses < _MOST_MISSES else 0
            moves = (shift + sign * step for step in range(reach + 1) for sign in (1, -1))
            for move in itertools.chain([0], moves):
                if _first_id(model, line.number + move, line) == each.id:
                    found[line.id], shift = each, move
                    break
            else:
                misses += 1
    return found


def _first_id(model: str, number: int, line: Line) -> str:
    return f"batch_req_{digest(model, number, line.data)}"


def _replace(path: Path, data: bytes) -> None:
    replace_file(path, data, f".{path.name}.draft")
