"""The resume file, which holds a job's scores until its output is written.

Each line is a CRC-32 in hex, a space, and JSON. The first describes the job, and each later one holds the
result of one input row. Lines are only added, so a kill or a power cut can tear only the end.
The CRC starts from the line's offset in the file, so a line is intact only where it was written.
"""

import fcntl
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

from rewardserve.models.offline.data import DataError

VERSION = 1


class ResumeFile:
    """An open, locked resume file."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path = path
        self._file = file

    @classmethod
    @contextmanager
    def held(cls, path: Path) -> Iterator["ResumeFile"]:
        """Opens or creates the file for this process alone, and removes it if it is left empty."""
        try:
            with path.open("a+b") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise DataError(f"another job is using {path}") from None
                try:
                    yield cls(path, file)
                finally:
                    if not os.fstat(file.fileno()).st_size:
                        path.unlink(missing_ok=True)
        except OSError as error:
            raise DataError(f"{error.filename or path} cannot be used: {error.strerror or error}") from error

    def job(self) -> dict[str, Any] | None:
        """Returns the job's description, or None if no job got as far as a result."""
        self._file.seek(0)
        job = _parse(self._file.readline(), 0)
        if not isinstance(job, dict):
            if self._file.read(1):
                raise DataError(f"{self.path} is damaged, or is no resume file; --restart replaces it")
            return None
        if (version := job.pop("version", None)) != VERSION:
            raise DataError(f"{self.path} has format {version}, and this release reads format {VERSION}")
        return job

    def results(self) -> Iterator[Any]:
        """Yields the results up to the first torn or damaged line, and cuts the file off there."""
        self._file.seek(0)
        intact = len(self._file.readline())
        for line in self._file:
            if (result := _parse(line, intact)) is None:
                self._file.truncate(intact)
                return
            intact += len(line)
            yield result

    def keep(self, results: int) -> None:
        """Drops all but this many of the first results."""
        self._file.seek(0)
        self._file.truncate(sum(map(len, islice(self._file, 1 + results))))

    def begin(self, job: dict[str, Any]) -> None:
        self.clear()
        self.add([{"version": VERSION, **job}])

    def add(self, results: Iterable[Any]) -> None:
        end, lines = self._file.seek(0, os.SEEK_END), bytearray()
        for result in results:
            text = json.dumps(result).encode()
            lines += b"%s %s\n" % (_checksum(text, end + len(lines)), text)
        self._file.write(lines)
        self._file.flush()
        os.fsync(self._file.fileno())

    def clear(self) -> None:
        self._file.truncate(0)


def _checksum(text: bytes, offset: int) -> bytes:
    return b"%08x" % zlib.crc32(text, offset % 2**32)


def _parse(line: bytes, offset: int) -> Any:
    checksum, _, text = line[:-1].partition(b" ")
    return json.loads(text) if line.endswith(b"\n") and checksum == _checksum(text, offset) else None
