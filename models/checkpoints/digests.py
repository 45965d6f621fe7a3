"""Hashes files by their content, without reading large ones at every start."""

import hashlib
import json
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from rewardserve.models.core.cache_folder import cache_folder

_SHA256 = re.compile("[0-9a-f]{64}")
_BLOCK_BYTES = 1 << 22
REMEMBER_FROM_BYTES = 1 << 26
_CLOCK_TICK_SECONDS = 2  # on a coarse file system, two writes this close can get the same times


def digest_of(value: object) -> str:
    """Computes the SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def digest_files(files: Sequence[Path]) -> str:
    """Hashes the files' names and bytes, whatever folder they are in."""
    names = [file.name for file in files]
    if sum(file.stat().st_size >= REMEMBER_FROM_BYTES for file in files) < 2:
        return digest_of(dict(zip(names, map(_sha256, files), strict=True)))
    with ThreadPoolExecutor(8) as pool:
        return digest_of(dict(zip(names, pool.map(_sha256, files), strict=True)))


def _sha256(file: Path) -> str:
    file = file.resolve()
    if file.parent.name == "blobs" and _SHA256.fullmatch(file.name):
        return file.name  # The hub's cache names large files by their SHA-256.
    stat = file.stat()
    if stat.st_size < REMEMBER_FROM_BYTES:
        settled = time.time() - stat.st_ctime > _CLOCK_TICK_SECONDS
        return _read_once(file, _state_of(file)) if settled else _read_sha256(file)
    memo = _memo_for(file)
    with suppress(OSError, ValueError):
        if _SHA256.fullmatch(remembered := memo.read_text()):
            return remembered
    digest = _read_sha256(file)
    with suppress(OSError):  # A read-only home costs only time.
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(digest)
    return digest


def _memo_for(file: Path) -> Path:
    """Names the file that remembers a hash."""
    return cache_folder() / "digests-v1" / digest_of([str(file), *_state_of(file)])


def _state_of(file: Path) -> tuple[int, ...]:
    """Returns what any write changes. It changes ctime even if it restores the mtime."""
    stat = file.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@lru_cache(maxsize=4096)
def _read_once(file: Path, state: tuple[int, ...]) -> str:
    return _read_sha256(file)


def _read_sha256(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()
