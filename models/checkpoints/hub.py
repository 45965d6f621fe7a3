"""Downloads from the model hub: only what scoring needs, and from the cache when the hub is away."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import errors, snapshot_download

from rewardserve.models.checkpoints.files import (
    INDEXES,
    SIDE_HEADS,
    SUPPORT_FILES,
    first_present,
    shard_names,
)
from rewardserve.models.errors import LoadError


def download(name: str, revision: str | None) -> Path:
    """Returns the snapshot's folder, which is named after its commit."""
    wanted = [*SUPPORT_FILES, *INDEXES, *SIDE_HEADS, "model.safetensors", "adapter_model.safetensors"]
    folder = _fetch(name, revision, wanted)
    if not (folder / "model.safetensors").is_file():
        index = first_present(folder, INDEXES)
        _fetch(name, folder.name, shard_names(index) if index else ["pytorch_model.bin", "adapter_model.*"])
    return folder


def _fetch(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    try:
        folder = snapshot_download(name, revision=revision, allow_patterns=[*patterns], ignore_patterns="*/*")
    except Exception as error:  # The hub's client lets its HTTP library's own errors through.
        raise LoadError(_explain(error, name, revision)) from error
    return Path(folder)


def _explain(error: Exception, name: str, revision: str | None) -> str:
    if isinstance(error, errors.HFValidationError):
        return f"{name!r} is neither a folder nor a hub name such as 'owner/model'"
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated: accept its terms on the model hub, and set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r} on the model hub"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"{name!r} is neither a folder nor a model on the hub (a private model needs HF_TOKEN)"
    if isinstance(error, errors.LocalEntryNotFoundError):
        cause = f" ({first_line(error.__cause__)})" if error.__cause__ else ""
        return f"{name!r} is not a folder or a fully cached model, and the hub did not supply it{cause}"
    return f"could not download {name}: {first_line(error)}"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
