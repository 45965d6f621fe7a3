"""A model's files on disk, whether they came from the hub or a folder."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from rewardserve.models.checkpoints.digests import digest_files
from rewardserve.models.checkpoints.files import (
    has_trl_marks,
    read_json_object,
    side_files,
    support_files,
    weight_files,
)
from rewardserve.models.checkpoints.hub import download, first_line
from rewardserve.models.checkpoints.quantized_weights import join_quantized
from rewardserve.models.checkpoints.tensors import StoredTensor, list_tensors
from rewardserve.models.checkpoints.tokenizer_file import following_file
from rewardserve.models.core.errors import LoadError
from rewardserve.models.engine.inputs import Adapter
from rewardserve.models.engine.saved_format import SavedFormat

_FULL_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class Checkpoint:
    """A model's folder, downloaded first if `path` is a hub name. No code in it is ever run."""

    adapter_task: str | None = None
    """PEFT's `task_type`, if this is an adapter that gives one."""

    def __init__(self, path: str, revision: str | None = None) -> None:
        folder = Path(path).expanduser()
        self.revision: str | None = None
        """The hub commit, if it came from the hub."""
        if folder.is_dir():
            if revision is not None:
                raise LoadError(f"revision is for hub models, and {path} is a folder")
            self.folder = folder.resolve()
            self.path = str(self.folder)
        elif folder.exists():
            raise LoadError(f"{path} is a file; give the folder that holds the model")
        elif path.startswith(("/", ".", "~")):
            raise LoadError(f"there is no folder {path}")
        else:
            self.folder = download(path, revision)
            self.path, self.revision = path, self.folder.name

    def __str__(self) -> str:
        return self.path

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """The tensors by name. A quantized weight and its scales are one, which loads in floating point."""
        files = weight_files(self.folder)
        if not files:
            raise LoadError(f"{self} holds no weights: no model.safetensors, pytorch_model.bin or shards")
        tensors: dict[str, StoredTensor] = {}
        for tensor in (each for file in files for each in list_tensors(file)):
            if (earlier := tensors.get(tensor.name)) and not earlier.equals(tensor):
                raise LoadError(
                    f"{self} has different values for {tensor.name} in {earlier.file.name} and "
                    f"{tensor.file.name}; remove the one that is not wanted"
                )
            tensors[tensor.name] = tensor
        return join_quantized(tensors, self.saved_format)

    @cached_property
    def saved_format(self) -> SavedFormat | None:
        """How the weights were quantized before they were saved, if they were."""
        return SavedFormat.declared_in(self.raw_config)

    @property
    def side_tensors(self) -> set[str]:
        """The names of the tensors that are stored beside the model, in a head's own file."""
        folders = {each.file.parent for each in self.tensors.values()}
        files = {file for folder in folders for file in side_files(folder)}
        return {name for name, each in self.tensors.items() if each.file in files}

    @cached_property
    def digest(self) -> str:
        """A hash of the weights, the config and the tokenizer."""
        return self._current_digest()

    def has_changed(self) -> bool:
        """Tells whether the files no longer have the `digest` that was first read from them."""
        try:
            return self._current_digest() != self.digest
        except (OSError, LoadError):
            return True

    def _current_digest(self) -> str:
        return digest_files([*weight_files(self.folder), *support_files(self.folder)])

    @property
    def backbone_digest(self) -> str:
        """A hash of the files that stay the same whichever adapter is run on them."""
        return self.digest

    @property
    def has_tokenizer(self) -> bool:
        return any(any(self.folder.glob(name)) for name in ("tokenizer.json", "vocab.*", "*.model"))

    @property
    def saved_by_trl(self) -> bool:
        return has_trl_marks(self.folder)

    @property
    def made_from(self) -> str:
        """The name or path of the model that this one was loaded from before it was saved, if it says."""
        return str(self.raw_config.get("_name_or_path") or "")

    @property
    def base_path(self) -> str:
        """The hub name or folder that holds the backbone's weights."""
        return self.path

    def check_adapter(self) -> None:
        """Raises LoadError if `load_adapter` would, without using up one of the adapters' numbers."""

    def load_adapter(self) -> Adapter | None:
        """Returns the LoRA adapter that has to be added to the weights in `folder`, if any."""
        return None

    @cached_property
    def raw_config(self) -> dict[str, Any]:
        """The contents of config.json, even if transformers does not know them. Empty if there is none."""
        file = self.folder / "config.json"
        return read_json_object(file) if file.is_file() else {}

    def load_config(self) -> PreTrainedConfig:
        if not self.raw_config:
            raise LoadError(f"{self} has no config.json")
        if (model_type := self.raw_config.get("model_type")) not in CONFIG_MAPPING:
            raise LoadError(
                f"{self} has model_type {model_type!r}, which this version of transformers does not know, "
                "and code that comes with a checkpoint is never run"
            )
        try:
            return cast(PreTrainedConfig, AutoConfig.from_pretrained(self.folder, trust_remote_code=False))
        except Exception as error:  # Each config class validates in its own way.
            raise LoadError(f"the config.json of {self} cannot be used: {error}") from error

    def load_tokenizer(self, *, rebuilt: bool = False) -> PreTrainedTokenizerBase:
        """Loads the tokenizer with the rules of its tokenizer.json, or else as transformers rebuilds it."""
        # Given no files, transformers makes up an empty tokenizer from the config.
        if not self.has_tokenizer:
            raise LoadError(f"{self} has no tokenizer; save it beside the weights")
        try:
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=False
            )
            return tokenizer if rebuilt else following_file(tokenizer, self.folder / "tokenizer.json")
        except Exception as error:  # The tokenizers library raises plain Exceptions.
            raise LoadError(f"the tokenizer of {self} cannot be loaded: {first_line(error)}") from error

    def head_tensor(self, name: str, device: torch.device | str, rows: Sequence[int] | None = None) -> Tensor:
        """Loads a tensor in float32 straight from its file, so that no dtype or quantization touches it."""
        return self.as_float32(name, self.tensors[name].load(), device, rows)

    def as_float32(
        self, name: str, tensor: Tensor, device: torch.device | str, rows: Sequence[int] | None = None
    ) -> Tensor:
        """Refuses a head's tensor unless it holds finite floats."""
        if tensor.dtype not in _FULL_FLOATS:
            raise LoadError(f"{self} stores its head {name} quantized, as {tensor.dtype}; it must be a float")
        if rows is not None:
            tensor = tensor[list(rows)]
        if not tensor.isfinite().all():
            raise LoadError(f"{self} has values that are not finite in its head {name}")
        return tensor.to(device, torch.float32)
