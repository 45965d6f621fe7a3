"""The format of a novelty file: a summary of the hidden states that one model's head reads on usual data."""

import hashlib
import json
import tempfile
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from torch.nn.functional import normalize

from rewardserve.models.core.errors import LoadError

VERSION = 1


@dataclass(frozen=True)
class Ellipsoid:
    """The mean and the main directions of some states, each scaled to length 1."""

    mean: Tensor
    directions: Tensor
    """Orthonormal rows [rank, width]."""
    discounts: Tensor
    """The share of an offset along each direction that does not count, since the states vary that way."""

    def to(self, device: torch.device) -> "Ellipsoid":
        return Ellipsoid(**{name: tensor.to(device) for name, tensor in vars(self).items()})

    def distances(self, states: Tensor) -> Tensor:
        """Gives each row's Mahalanobis distance, times a constant, as [rows, 1]."""
        offsets = normalize(states) - self.mean
        usual = offsets @ self.directions.T * self.discounts
        return torch.addmm(offsets, usual, self.directions, alpha=-1).square().sum(1, keepdim=True).sqrt()


@dataclass(frozen=True)
class StateSummary:
    """Where the reference states lie, and how far from them those of held-out prompts lie."""

    ellipsoid: Ellipsoid
    held_out: Tensor
    """The held-out distances, in rising order."""

    def novelty(self, distance: float) -> float:
        """Gives the share of held-out distances below this one. It is interpolated, so it never jumps."""
        return float(np.interp(distance, *self._curve, left=0, right=1))

    @cached_property
    def digest(self) -> str:
        parts = (tensor.numpy().tobytes() for tensor in self.tensors().values())
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def tensors(self) -> dict[str, Tensor]:
        named = {**vars(self.ellipsoid), "held_out": self.held_out}
        return {name: tensor.contiguous() for name, tensor in named.items()}

    @cached_property
    def _curve(self) -> tuple[Any, Any]:
        count = len(self.held_out)
        return self.held_out.double().numpy(), (np.arange(count) + 0.5) / count


@dataclass(frozen=True)
class Origin:
    """The model whose states were summarised."""

    files: str
    """The digest of its checkpoint, with any adapter."""
    inputs: str
    """A digest of the token ids that it makes of some sample pairs, and of where it reads them."""
    quantization: str


@dataclass(frozen=True)
class NoveltyFile:
    """A summary and its origin, stored in one safetensors file."""

    summary: StateSummary
    origin: Origin

    @classmethod
    def read(cls, file: Path) -> "NoveltyFile":
        if not file.is_file():
            raise LoadError(f"there is no novelty file {file}; rewardserve calibrate --novelty writes one")
        try:
            with safe_open(file, "pt") as stored:
                metadata = stored.metadata() or {}
                if (version := metadata["novelty_version"]) != str(VERSION):
                    raise LoadError(
                        f"{file} has novelty format {version:.20}, and this release reads {VERSION}"
                    )
                tensors = {name: stored.get_tensor(name).clone() for name in stored.keys()}  # noqa: SIM118
            held_out = tensors.pop("held_out")
            found = cls(
                StateSummary(Ellipsoid(**tensors), held_out), Origin(**json.loads(metadata["origin"]))
            )
            if found.summary.digest == metadata["sha256"]:
                return found
        except OSError as error:
            raise LoadError(f"{file} cannot be read: {error.strerror or error}") from error
        except (SafetensorError, KeyError, TypeError, ValueError):
            pass
        raise LoadError(f"{file} is damaged, or is not a novelty file")

    def write(self, file: Path) -> None:
        """Replaces the file in one step, as a server may read it at any time."""
        origin = json.dumps(asdict(self.origin))
        metadata = {"novelty_version": str(VERSION), "origin": origin, "sha256": self.summary.digest}
        try:
            with tempfile.TemporaryDirectory(dir=file.parent, prefix=".novelty-") as scratch:
                (unfinished := Path(scratch, "file")).write_bytes(save(self.summary.tensors(), metadata))
                unfinished.replace(file)
        except OSError as error:
            raise LoadError(f"{file} cannot be written: {error.strerror or error}") from error
