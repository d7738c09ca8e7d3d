"""Writes a result's file."""

import os
import uuid
from pathlib import Path

from octavo.spec.errors import OctavoError


def write_whole(path: str, data: bytes) -> None:
    """A reader finds the old file or the new one, whenever the writer fails."""
    try:
        if Path(path).exists() and not Path(path).is_file():  # such as /dev/stdout
            Path(path).write_bytes(data)
            return
        target = Path(path).resolve()  # a link stays a link
        draft = target.with_name(f".octavo-{uuid.uuid4().hex}")
        try:
            with draft.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise OctavoError(f"cannot write {path}: {error.strerror}. Choose another path.") from None
