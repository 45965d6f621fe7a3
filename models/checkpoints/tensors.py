"""Looks into weight files without loading them whole, and without running anything in them."""

import pickle
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from rewardserve.models.checkpoints.hub import first_line
from rewardserve.models.core.errors import LoadError

_MOST_NAMES_SHOWN = 8
_BYTE_DTYPES = ("F8", "I8", "U8")


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a weights file, known by its name and shape until it is loaded."""

    file: Path
    name: str
    shape: tuple[int, ...]
    in_bytes: bool = False
    """True if each stored value is one byte, which is no weight until something scales it."""

    def load(self) -> Tensor:
        if self.file.suffix != ".safetensors":
            return _unpickle(self.file)[self.name].clone()
        with safe_open(self.file, "pt") as stored:
            tensor: Tensor = stored.get_tensor(self.name)
        return tensor.clone()

    def mapped(self, files: "MappedFiles") -> Tensor:
        """Returns the values with no copy, where the format allows."""
        return files[self.file][self.name]

    def equals(self, other: "StoredTensor") -> bool:
        """Compares the values, whatever the two dtypes."""
        return self.shape == other.shape and bool((self.load() == other.load()).all())


class MappedFiles(dict[Path, dict[str, Tensor]]):
    """The tensors of each file that is asked for, memory-mapped where the format allows."""

    def __missing__(self, file: Path) -> dict[str, Tensor]:
        self[file] = load_file(file) if file.suffix == ".safetensors" else _unpickle(file)
        return self[file]


def list_tensors(file: Path) -> list[StoredTensor]:
    if not file.is_file():
        raise LoadError(f"the weights file {file} is missing")
    try:
        if file.suffix != ".safetensors":
            tensors = _unpickle(file).items()
            return [StoredTensor(file, name, tuple(each.shape), each.itemsize == 1) for name, each in tensors]
        with safe_open(file, "pt") as stored:
            names = stored.keys()
            return [
                StoredTensor(file, name, tuple(each.get_shape()), each.get_dtype().startswith(_BYTE_DTYPES))
                for name, each in zip(names, map(stored.get_slice, names), strict=True)
            ]
    except pickle.UnpicklingError as error:
        raise LoadError(f"{file} is corrupt or holds more than weights, so it was not loaded") from error
    except (SafetensorError, OSError, RuntimeError, EOFError, LookupError, AttributeError) as error:
        raise LoadError(f"{file} is corrupt or incomplete ({first_line(error)})") from error


def map_tensors(tensors: Iterable[StoredTensor]) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor under its stored name, memory-mapped where the format allows."""
    files = MappedFiles()
    return ((each.name, each.mapped(files)) for each in tensors)


def name_some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    hidden = len(ordered) - _MOST_NAMES_SHOWN
    return ", ".join(ordered[:_MOST_NAMES_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")


def _unpickle(file: Path) -> dict[str, Tensor]:
    mappable = zipfile.is_zipfile(file)
    tensors: dict[str, Tensor] = torch.load(file, map_location="cpu", weights_only=True, mmap=mappable)
    return tensors
