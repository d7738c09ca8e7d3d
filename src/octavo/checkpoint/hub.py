"""One commit of a model on the Hugging Face hub, which may fail in any way."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn, TypeVar
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, get_token_to_send  # type: ignore[attr-defined]

from octavo.checkpoint.folder import CONFIG, VOCABULARIES, weight_names
from octavo.checkpoint.snapshots import COMMIT, Snapshot
from octavo.console import log
from octavo.spec.errors import OctavoError, first_line
from octavo.spec.files import read_json

T = TypeVar("T")

_SECONDS = 3  # that the hub has for an answer which the cache can do without
_PATIENT_SECONDS = 60
_SMALL_FILES = (".json", ".jinja", ".txt", ".model")
# Files that are not read beside another.
_SUPERSEDED = dict.fromkeys(("vocab.json", "merges.txt", "tokenizer.model"), "tokenizer.json")
_SUPERSEDED["chat_template.json"] = "chat_template.jinja"


class Repository:
    """A file is absent only if the hub has said so, now or before.

    A cache that is whole outlives the hub: the files that it knows nothing of go to `unchecked`.
    Any other waits as long as the hub client does, and then fails.
    """

    def __init__(
        self, name: str, revision: str | None, cache: str | None, token: str | bool | None
    ) -> None:
        self._token = token
        self.name, self._id = name, name.rstrip("/")
        self._revision, self._cache = revision or "main", cache
        self._root = Path(cache or constants.HF_HUB_CACHE, f"models--{self._id.replace('/', '--')}")
        self.snapshot = Snapshot.of(name, self._root, self._revision)
        self.needs_weights = False  # else a tokenizer makes the cache whole
        self.unchecked: list[str] = []
        self.down = False
        self._opened = self._listed = False
        self._updating = False  # from a whole commit, to which any failure falls back
        self._unlisted: str | None = None  # why there is no listing

    def has(self, file: str) -> bool:
        self._open()
        if file in _SUPERSEDED and self.has(_SUPERSEDED[file]):
            return bool(self.snapshot and self.snapshot.has(file))
        if self.snapshot is None:  # there is no config.json to name the commit
            return self._download(file) is not None
        if self.snapshot.knows(file) is None:
            self._list()
        known = self.snapshot.knows(file)
        return self._ask(self.snapshot, file) if known is None else known

    def find(self, file: str) -> Path | None:
        if not self.has(file):
            return None
        path = self.snapshot and self.snapshot.find(file)
        return path or self._download(file) or self._refuse(file, "it has a name but no content")

    def names(self, folder: str = "") -> list[str]:
        self._open()
        failure = self._list()
        if self.snapshot is None:
            return []
        if (listing := self.snapshot.listing) is not None:
            return sorted(n for n in listing if PurePosixPath(n).parent == PurePosixPath(folder))
        if folder and (failure or self.down):
            if failure and not self.whole():
                self._refuse(f"{folder}/", failure)
            self._doubt(f"{folder}/")
        return self.snapshot.names(folder)

    def tensor_names(self, file: str, seconds: float = _PATIENT_SECONDS) -> list[str]:
        """From the header of a file that need not be downloaded."""
        parse = hub.parse_safetensors_file_metadata
        header = _within(seconds, lambda: parse(self._id, file, **self._where))
        return list(header.tensors)

    def whole(self) -> bool:
        if self.snapshot is None:
            return False
        if self.needs_weights:
            return self.snapshot.has_weights()
        return any(map(self.snapshot.has, VOCABULARIES))

    @property
    def _where(self) -> dict[str, Any]:
        return {"revision": self._at, "token": self._token}

    @property
    def _at(self) -> str:
        return self.snapshot.commit if self.snapshot else self._revision

    def _open(self) -> None:
        """Settles the commit, so that all files come from the same."""
        if self._opened:
            return
        self._opened, self.down = True, constants.HF_HUB_OFFLINE
        cached = self.snapshot
        if cached is None:
            self._download(CONFIG)
        elif not self.down and not COMMIT.fullmatch(self._revision):
            try:
                if (latest := self._probe(cached, self._revision)) != cached.commit:
                    self._update(cached, Snapshot(self.name, self._root, latest))
            except Exception as error:  # the hub client passes on those of its HTTP library
                self.snapshot = cached
                self._give_up(error)
            self._updating = False

    def _probe(self, cached: Snapshot, revision: str) -> str:
        """Asks for a file that is known to exist, so that even a 404 is a failure."""
        file = CONFIG if cached.has(CONFIG) else cached.names()[0]
        url = constants.HUGGINGFACE_CO_URL_TEMPLATE.format(
            repo_id=self._id, revision=quote(revision, safe=""), filename=quote(file)
        )
        return _commit_at(url, self._token) or self._look(file, revision, _SECONDS)

    def _update(self, old: Snapshot, new: Snapshot) -> None:
        """The revision moves on only when the new commit is as complete as the old."""
        self._updating, self.snapshot = self.whole(), new
        if old.has(CONFIG):
            read_json(_within(2 * _SECONDS, lambda: self._fetch(CONFIG)))
        for file in old.names():
            if file.endswith(_SMALL_FILES) and self.has(file) and not new.has(file):
                self._fetch(file)
        if old.has_weights() and self.needs_weights:
            for file in weight_names(self):
                self.tensor_names(file, _SECONDS)
                self.find(file)
        if new.has_weights() or not old.has_weights():
            new.stand_for(self._revision)

    def _list(self) -> str | None:
        """Asks for all names at once, which some mirrors cannot give. Returns any failure."""
        snapshot = self.snapshot
        if snapshot and snapshot.listing is None and not (self.down or self._listed):
            self._listed = True
            whole = self._updating or self.whole()
            seconds = _SECONDS if whole else _PATIENT_SECONDS
            try:
                if whole:  # the client would retry
                    _peek(
                        f"{constants.ENDPOINT}/api/models/{self._id}/tree/{self._at}",
                        seconds,
                        self._token,
                    )
                files = _within(seconds, lambda: hub.list_repo_files(self._id, **self._where))
                if set(snapshot.names()) <= set(files):
                    snapshot.note_listing(files)
            except Exception as error:
                self._unlisted = None if _status(error) == 404 else _reason(error)
                if self._unlisted and self._updating:
                    raise
        return self._unlisted

    def _ask(self, snapshot: Snapshot, file: str) -> bool:
        whole = self._updating or self.whole()
        if constants.HF_HUB_OFFLINE or (self.down and whole):
            return self._doubt(file)
        try:
            return bool(self._look(file, self._at, _SECONDS if whole else _PATIENT_SECONDS))
        except Exception as error:
            if _not_found(error):
                snapshot.note_absent(file)
                return False
            if self._updating:
                raise
            failure = error
        if not whole:  # the client tries again, for as long as the hub asks it to
            return self._download(file) is not None
        try:
            self._probe(snapshot, self._at)
        except Exception as error:
            self._give_up(error)
            return self._doubt(file)
        self._refuse(file, failure)  # the hub works, and withholds this file alone

    def _doubt(self, file: str) -> bool:
        if not constants.HF_HUB_OFFLINE and file not in self.unchecked:
            self.unchecked.append(file)
        return False

    def _give_up(self, error: Exception) -> None:
        self.down = True
        log.warning(
            "The hub failed for %s (%s). Using commit %.7s from the cache.",
            self.name,
            _reason(error),
            self._at,
        )

    def _look(self, file: str, revision: str, seconds: float) -> str:
        """The commit that has a file. One request, with no retry."""
        url = hub.hf_hub_url(self._id, file, revision=revision)
        metadata = partial(hub.get_hf_file_metadata, token=self._token)
        return _checked(_within(seconds, lambda: metadata(url, timeout=seconds)).commit_hash)

    def _fetch(self, file: str) -> Path:
        """The client retries for minutes, so a whole cache first tries its requests once."""
        if file.endswith(_SMALL_FILES) and (self._updating or self.whole()):
            seconds = _SECONDS if self._updating else constants.HF_HUB_DOWNLOAD_TIMEOUT
            self._look(file, self._at, seconds)
            _peek(hub.hf_hub_url(self._id, file, revision=self._at), seconds, self._token)
        return Path(hub.hf_hub_download(self._id, file, cache_dir=self._cache, **self._where))

    def _download(self, file: str) -> Path | None:
        try:
            path = self._fetch(file)
        except Exception as error:
            if not _not_found(error):
                self._refuse(file, error)
            return None
        if self.snapshot is None:
            self.snapshot = Snapshot(self.name, self._root, path.parents[file.count("/")].name)
        return path

    def _refuse(self, file: str, error: Exception | str) -> NoReturn:
        if isinstance(error, errors.GatedRepoError):
            problem = "it is gated. Accept its terms on the hub, then set HF_TOKEN"
        elif isinstance(error, errors.RevisionNotFoundError):
            problem = f"it has no revision {self._revision}. Check --revision"
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            problem = (
                "no folder and no model on the hub has that name. "
                "Check the spelling; for a private model, set HF_TOKEN"
            )
        else:
            problem = (
                f"{file} is not in the local cache, and the hub did not provide it "
                f"({error if isinstance(error, str) else _reason(error)}). "
                "Check the name and the network and try again, or pass a folder"
            )
        raise OctavoError(f"cannot load {self.name}: {problem}.") from None


def _commit_at(url: str, token: str | bool | None) -> str | None:
    """The commit that the hub's first answer names, or None if the model has moved.

    Every start asks this. The client's way imports its downloader, and makes further requests.
    """

    def ask() -> Any:
        secret = get_token_to_send(token)
        headers = {"Authorization": f"Bearer {secret}"} if secret else {}
        return hub.get_session().head(
            url, headers=headers, timeout=_SECONDS, follow_redirects=False
        )

    response = _within(_SECONDS, ask)
    commit = response.headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT)
    if not response.is_redirect:
        hub.hf_raise_for_status(response)
    elif not commit:
        return None
    return _checked(commit)


def _checked(commit: str | None) -> str:
    if not commit or not COMMIT.fullmatch(commit):
        raise ValueError("its answer names no commit")
    return commit


def _peek(url: str, seconds: float, token: str | bool | None) -> None:
    """Raises if a GET fails. One request, with no retry, whose body is left unread."""

    def ask() -> None:
        how: dict[str, Any] = {"headers": build_hf_headers(token=token), "follow_redirects": True}
        with hub.get_session().stream("GET", url, timeout=seconds, **how) as response:
            hub.hf_raise_for_status(response)

    _within(seconds, ask)


def _within(seconds: float, work: Callable[[], T]) -> T:
    """HTTP's timeouts bound neither a name's look-up nor an answer that trickles."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)  # an executor's would hold up the exit
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"no answer in {seconds} s")
    return outcome.result()


def _cause(error: Exception) -> BaseException:
    wrapped = isinstance(error, errors.LocalEntryNotFoundError)
    return (error.__cause__ or error) if wrapped else error


def _status(error: Exception) -> int | None:
    return getattr(getattr(_cause(error), "response", None), "status_code", None)


def _not_found(error: Exception) -> bool:
    """Of the file, and not of its repository or commit. Mirrors send a bare 404."""
    wider = errors.RepositoryNotFoundError | errors.RevisionNotFoundError
    return _status(error) == 404 and not isinstance(_cause(error), wider)


def _reason(error: Exception) -> str:
    return f"HTTP {status}" if (status := _status(error)) else first_line(_cause(error))
