"""The format of a novelty file: a summary of the hidden states that one model's head reads on usual data."""

import hashlib
import json
import tempfile
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from torch.nn.functional import normalize

from rewardserve.models.core.errors import LoadError

VERSION = 1
_TENSORS = ("landmarks", "held_out")


def nearest_distances(landmarks: Tensor, states: Tensor) -> Tensor:
    """Scales each state to length 1, and gives its distance from the nearest landmark, as [rows, 1]."""
    units = normalize(states)
    nearest = landmarks[(units @ landmarks.T).argmax(1)]
    # The products are all close to 1, so a distance that was taken from them would be mostly rounding.
    return cast(Tensor, torch.linalg.vector_norm(units - nearest, dim=1, keepdim=True))


@dataclass(frozen=True)
class StateSummary:
    """Where the reference states lie, and how far from them those of held-out prompts lie."""

    landmarks: Tensor
    """Reference states [count, width], each scaled to length 1."""
    held_out: Tensor
    """The held-out states' distances, in rising order."""

    def novelty(self, distance: float) -> float:
        """Gives the share of held-out distances below this one. It is interpolated, so it never jumps."""
        return float(np.interp(distance, *self._curve, left=0, right=1))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.landmarks.numpy().tobytes() + self.held_out.numpy().tobytes()).hexdigest()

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
                summary = StateSummary(*(stored.get_tensor(name).clone() for name in _TENSORS))
            found = cls(summary, Origin(**json.loads(metadata["origin"])))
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
        tensors = {name: getattr(self.summary, name).contiguous() for name in _TENSORS}
        try:
            with tempfile.TemporaryDirectory(dir=file.parent, prefix=".novelty-") as scratch:
                (unfinished := Path(scratch, "file")).write_bytes(save(tensors, metadata))
                unfinished.replace(file)
        except OSError as error:
            raise LoadError(f"{file} cannot be written: {error.strerror or error}") from error
