"""What the hub client's cache knows of one repository."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from octavo.checkpoint.folder import Folder, weight_names
from octavo.spec.errors import OctavoError
from octavo.spec.files import read_json, replace_file

COMMIT = re.compile("[0-9a-f]{40}")


class Snapshot(Folder):
    """The files of a commit that have been downloaded, and what is known of the others."""

    def __init__(self, name: str, repository: Path, commit: str) -> None:
        super().__init__(name, repository / "snapshots" / commit)
        self.commit, self._repository = commit, repository
        self._absent = repository / ".no_exist" / commit  # which the hub client shares
        self._listing = repository / ".listings" / f"{commit}.json"
        self.listing: list[str] | None = None  # every file that the commit has
        with suppress(OctavoError):
            self.listing = read_json(self._listing, list)

    @classmethod
    def of(cls, name: str, repository: Path, revision: str) -> "Snapshot | None":
        with suppress(OSError, ValueError):
            pinned = COMMIT.fullmatch(revision)
            commit = revision if pinned else (repository / "refs" / revision).read_text().strip()
            if (snapshot := cls(name, repository, commit)).names():
                return snapshot
        return None

    def find(self, file: str) -> Path | None:
        """A link whose blob was deleted is a file that must be downloaded again."""
        path = self._path / file
        return path if os.path.isfile(path) else None

    def has_weights(self) -> bool:
        with suppress(OctavoError):
            return all(map(self.has, weight_names(self)))
        return False

    def knows(self, file: str) -> bool | None:
        """Whether the commit has a file, or None if only the hub can say."""
        if os.path.lexists(self._path / file):
            return True
        if self.listing is not None:
            return file in self.listing
        return False if os.path.isfile(self._absent / file) else None

    def note_absent(self, file: str) -> None:
        _write(self._absent / file, "")

    def note_listing(self, files: list[str]) -> None:
        self.listing = files
        _write(self._listing, json.dumps(files))

    def stand_for(self, revision: str) -> None:
        _write(self._repository / "refs" / revision, self.commit)


def _write(path: Path, text: str) -> None:
    """Other processes read meanwhile. A cache that is read-only or full loses only a note."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, text.encode())
