"""Takes a model's tensors off their device and brings them back, whichever backend holds them.

It finds the tensors by following references, and empties their storages in place. Every view and closure
therefore stays valid, and only a part that remembers addresses has to know about it.
"""

import ctypes
import gc
import logging
import platform
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import IO, Any

import torch
from torch import Tensor, UntypedStorage

from rewardserve.models.core.cache_folder import cache_folder

_SMALL_BYTES = 4096
"""Tensors up to this size stay, as a library may share its constant tables among all models."""
_SCRATCH = "_rewardserve_scratch"
# These lead to the rest of the process, which may hold a trainer's tensors.
_NOT_FOLLOWED = (type, ModuleType, FrameType, BuiltinFunctionType, logging.Logger, threading.Thread)


class Recording(ABC):
    """A part of a runner that remembers tensors' addresses, as a CUDA graph does."""

    @abstractmethod
    def discard(self) -> None:
        """Drops all that was recorded. The tensors are about to move."""

    @abstractmethod
    def record(self) -> None:
        """Records it again, with the tensors at their new addresses."""


def scratch(tensor: Tensor) -> Tensor:
    """Marks a tensor whose values are not needed after the runner's `recover`, so they are not saved."""
    setattr(tensor, _SCRATCH, True)
    return tensor


class Offloaded:
    """Empties the tensors that `holder` refers to. Nothing may use them until `restore` has returned.

    A GPU's tensors are kept in host memory, and the host's own in a temporary file.
    """

    def __init__(self, holder: object, apart: tuple[type, ...] = ()) -> None:
        """Objects of the types in `apart` are left alone, with all that they refer to."""
        self._recordings = [each for each in _reachable(holder, apart) if isinstance(each, Recording)]
        try:
            for recording in self._recordings:
                recording.discard()
            self._sizes, saved = _storages(_reachable(holder, apart))
            _synchronize(self._sizes)
            self._copies = {each: _host_copy(each) for each in saved if each.device.type != "cpu"}
            self._in_file = [each for each in saved if each.device.type == "cpu"]
            self._file = _written(self._in_file)
            _synchronize(self._sizes)
        except BaseException:
            self._record()
            raise
        self._empty()

    def restore(self) -> None:
        """Refills the tensors. If that fails, they are left empty, and it can be tried again."""
        try:
            for storage, size in self._sizes.items():
                storage.resize_(size)
            for storage, copy in self._copies.items():
                storage.copy_(copy, non_blocking=True)
            if self._file:
                _read(self._file, self._in_file)
            _synchronize(self._sizes)
            self._record()
        except BaseException:
            self._empty()
            raise
        self.close()

    def close(self) -> None:
        """Drops the saved values."""
        self._copies.clear()
        if self._file:
            self._file.close()

    @torch.inference_mode()
    def _record(self) -> None:
        for recording in self._recordings:
            recording.record()

    def _empty(self) -> None:
        for recording in self._recordings:
            recording.discard()
        for storage in self._sizes:
            storage.resize_(0)


def release_unused_memory(*, with_workspaces: bool = False) -> None:
    """Gives back the host and GPU memory that this process has reserved and no tensor uses.

    Freeing cuBLAS's workspaces too is safe only if the process has no CUDA graph left, not even a trainer's.
    """
    gc.collect()
    if platform.libc_ver()[0] == "glibc":  # It would keep the freed weights' pages for its own later use.
        ctypes.CDLL(None).malloc_trim(0)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call, unused-ignore]
        if with_workspaces:  # One that was cut from a large block keeps the whole block reserved.
            torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()


def reserved_gpu_bytes() -> int:
    """Returns what torch holds on all GPUs for this process. CUDA's own context comes on top."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call, unused-ignore]
        return 0
    return sum(map(torch.cuda.memory_reserved, range(torch.cuda.device_count())))


def _reachable(holder: object, apart: tuple[type, ...]) -> Iterator[object]:
    seen, waiting = {id(holder): holder}, [holder]
    while waiting:
        yield (each := waiting.pop())
        for referent in _referents(each):
            if id(referent) not in seen and not issubclass(type(referent), (_NOT_FOLLOWED, apart)):
                seen[id(referent)] = referent
                waiting.append(referent)


def _referents(holder: object) -> list[Any]:
    if isinstance(holder, FunctionType):  # Its globals are no part of the model.
        return [holder.__closure__, holder.__defaults__, holder.__kwdefaults__]
    return gc.get_referents(holder)


def _storages(parts: Iterable[object]) -> tuple[dict[UntypedStorage, int], list[UntypedStorage]]:
    """Returns the size of each storage that can be emptied, and those whose values have to be saved."""
    sizes: dict[UntypedStorage, int] = {}
    unsaved: set[UntypedStorage] = set()
    for part in parts:
        if isinstance(part, torch.cuda.CUDAGraph):
            raise TypeError("a CUDA graph is held by something that is not a Recording")
        if isinstance(part, Tensor) and part.layout == torch.strided and not part.is_meta:
            storage = part.untyped_storage()
            if storage.nbytes() > _SMALL_BYTES and storage.resizable():
                sizes[storage] = storage.nbytes()
                if hasattr(part, _SCRATCH):
                    unsaved.add(storage)
    return sizes, [storage for storage in sizes if storage not in unsaved]


def _synchronize(storages: Iterable[UntypedStorage]) -> None:
    for device in {each.device for each in storages if each.device.type == "cuda"}:
        torch.cuda.synchronize(device)


def _host_copy(storage: UntypedStorage) -> UntypedStorage:
    try:  # Pinned memory goes back to the GPU several times faster, but a container may allow little of it.
        copy = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu", pin_memory=True)
    except RuntimeError:
        copy = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu")
    copy.untyped_storage().copy_(storage, non_blocking=True)
    return copy.untyped_storage()


def _written(storages: list[UntypedStorage]) -> IO[bytes] | None:
    if not storages:
        return None
    file = _temporary_file()
    try:
        file.writelines(map(_memory_of, storages))
        file.flush()
    except BaseException:
        file.close()
        raise
    return file


def _read(file: Any, storages: list[UntypedStorage]) -> None:
    file.seek(0)
    for storage in storages:
        if file.readinto(_memory_of(storage)) != storage.nbytes():
            raise OSError("the temporary file of weights is cut short")


def _temporary_file() -> IO[bytes]:
    with suppress(OSError):  # The usual temporary folder comes second, as it is often in memory.
        cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=cache_folder())
    return tempfile.TemporaryFile()


def _memory_of(storage: UntypedStorage) -> Any:
    """Gives the storage's bytes as a buffer. A NumPy view would forbid resizing it ever again."""
    return (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
