"""Saves runs in the state folder, one file for each.

A file is a line of JSON with the format's version and a checksum, and a second line with the `Run`. So the
fields of `Run`, and of all that it holds, are a stored format: to change them, raise the version.
"""

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import ConfigDict, RootModel

from rewardserve.serve.errors import StartError
from rewardserve.serve.monitor.run import Run

FORMAT_VERSION = 2
_WITHOUT_NOVELTY = 1
"""A run that has no novelty is still written as this version, so that an older release can take it over."""


class _Stored(RootModel[Run]):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


def encode(run: Run) -> bytes:
    body = _Stored.model_construct(run).model_dump_json().encode()
    version = FORMAT_VERSION if "novelty" in run.total.measures else _WITHOUT_NOVELTY
    head = {"format_version": version, "sha256": hashlib.sha256(body).hexdigest()}
    return b"%b\n%b\n" % (json.dumps(head).encode(), body)


def decode(content: bytes) -> Run:
    """Reads a run from a file's content, or raises ValueError with the reason."""
    try:
        first, body = content.splitlines()
        head = json.loads(first)
        version, checksum = head["format_version"], head.get("sha256")
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ValueError("it is damaged, or not a run") from None
    if version not in (_WITHOUT_NOVELTY, FORMAT_VERSION):
        raise ValueError(
            f"its format is version {version!r:.20}, and this release reads up to {FORMAT_VERSION}"
        )
    if checksum != hashlib.sha256(body).hexdigest():
        raise ValueError("it is damaged")
    return _Stored.model_validate_json(body).root


class Store:
    """The folder of run files. It never replaces or deletes a file that it could not read."""

    def __init__(self, state_dir: str) -> None:
        self._folder = Path(state_dir).expanduser() / "runs"
        self._stamps: dict[Path, tuple[int, int, int]] = {}
        self._unreadable: set[Path] = set()
        self.notes: dict[Path, str] = {}
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError as error:
            raise StartError(f"state_dir: cannot write to {self._folder}: {error.strerror}") from error

    def changed_runs(self) -> Iterator[Run]:
        """Reads the runs that are new or have changed: during an upgrade, the old server still writes."""
        for path in sorted(self._folder.glob("*.jsonl")):
            if run := self._read_if_changed(path):
                yield run

    def write(self, name: str, content: bytes) -> None:
        path = self._path(name)
        self._read_if_changed(path)
        if path in self._unreadable:
            self._set_aside(path)
        self._folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        self._stamps[path] = _stamp(path)

    def delete(self, name: str) -> None:
        path = self._path(name)
        self._read_if_changed(path)
        if path not in self._unreadable:
            path.unlink(missing_ok=True)
            self._stamps.pop(path, None)

    def _path(self, name: str) -> Path:
        return self._folder / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.jsonl"

    def _read_if_changed(self, path: Path) -> Run | None:
        try:
            if self._stamps.get(path) == (stamp := _stamp(path)):
                return None
            content = path.read_bytes()
            self._stamps[path] = stamp
            if self._path((run := decode(content)).name) != path:
                raise ValueError("it has been renamed")
        except FileNotFoundError:
            run = None
        except (OSError, ValueError) as error:
            self._unreadable.add(path)
            reason = error.strerror if isinstance(error, OSError) else error
            self.notes[path] = (
                f"{path.name} in the state folder was not read, and is left as it is: {reason}."
            )
            return None
        self._unreadable.discard(path)
        self.notes.pop(path, None)
        return run

    def _set_aside(self, path: Path) -> None:
        kept = path.with_suffix(f".unread-{time.time_ns()}")
        with suppress(FileNotFoundError):
            path.rename(kept)
            self.notes[path] += f" Its run has started afresh, so the file is now named {kept.name}."
        self._unreadable.discard(path)


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size
