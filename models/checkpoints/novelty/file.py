"""The format of a novelty file: a summary of the hidden states that one model's head reads on usual data."""

import hashlib
import json
import tempfile
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from rewardserve.models.checkpoints.digests import digest_of
from rewardserve.models.checkpoints.novelty.measure import Landmarks, StateSummary
from rewardserve.models.core.errors import LoadError

VERSION = 1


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

    @cached_property
    def digest(self) -> str:
        """Covers the summary alone, with its tensors' shapes and types."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self._tensors().items()):
            digest.update(f"{name} {tensor.dtype} {[*tensor.shape]}".encode() + tensor.numpy().tobytes())
        return digest.hexdigest()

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
                StateSummary(Landmarks(**tensors), held_out), Origin(**json.loads(metadata["origin"]))
            )
            if found._checksum() == metadata["sha256"]:
                return found
        except OSError as error:
            raise LoadError(f"{file} cannot be read: {error.strerror or error}") from error
        except (SafetensorError, KeyError, TypeError, ValueError):
            pass
        raise LoadError(
            f"{file} is damaged, or is not a novelty file; rewardserve calibrate --novelty writes one"
        )

    def write(self, file: Path) -> None:
        """Replaces the file in one step, as a server may read it at any time."""
        origin = json.dumps(asdict(self.origin))
        metadata = {"novelty_version": str(VERSION), "origin": origin, "sha256": self._checksum()}
        try:
            with tempfile.TemporaryDirectory(dir=file.parent, prefix=".novelty-") as scratch:
                (unfinished := Path(scratch, "file")).write_bytes(save(self._tensors(), metadata))
                unfinished.replace(file)
        except OSError as error:
            raise LoadError(f"{file} cannot be written: {error.strerror or error}") from error

    def _checksum(self) -> str:
        return digest_of([self.digest, asdict(self.origin)])

    def _tensors(self) -> dict[str, Tensor]:
        named = {**vars(self.summary.landmarks), "held_out": self.summary.held_out}
        return {name: tensor.contiguous() for name, tensor in named.items()}
