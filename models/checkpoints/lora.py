"""Presents a PEFT LoRA adapter and its base as one checkpoint, so that any family can load it."""

import copy
import math
import re
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from rewardserve.models.checkpoints.checkpoint import Checkpoint
from rewardserve.models.checkpoints.digests import digest_files, digest_of
from rewardserve.models.checkpoints.files import read_json_object, support_files
from rewardserve.models.checkpoints.tensors import StoredTensor, map_tensors, name_some
from rewardserve.models.core.errors import LoadError
from rewardserve.models.engine.inputs import Adapter
from rewardserve.models.engine.weights.adapters import TEXT_PART
from rewardserve.models.text.shared_backend import share

_CONFIG = "adapter_config.json"
_BASE_KEY = "base_model_name_or_path"
_WRAPPER = "base_model.model."
_BACKBONE = r"(language_model\.model|\w+)"  # The first is a multimodal model's, before transformers 4.52.
_FACTOR = re.compile(rf"base_model\.model\.{_BACKBONE}\.(?P<layer>.+)\.lora_[AB]\.weight")
_HEADS = ("score", "v_head", "value_head", "regression_head")
_ADVICE = "merge the adapter into its base with PEFT's merge_and_unload, and serve the result"

# A key outside these two lists must be switched off, so that a feature new to PEFT is refused too.
_ANY_VALUE = (
    *("base_model_name_or_path", "revision", "r", "lora_alpha", "use_rslora", "alpha_pattern"),
    # Which layers have what rank is read from the tensors.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "rank_pattern"),
    *("modules_to_save", "task_type", "auto_mapping", "inference_mode", "peft_version", "lora_dropout"),
    *("eva_config", "megatron_core", "qalora_group_size"),
)
_SOME_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The others, such as PiSSA and LoftQ, alter the base's own weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "nora"),
}


def with_base(checkpoint: Checkpoint, base_model: str | None = None) -> Checkpoint:
    """Joins an adapter to `base_model`, or else to the base that it names. Others stay as they are."""
    if (checkpoint.folder / _CONFIG).is_file():
        return LoraCheckpoint(checkpoint, base_model)
    if base_model is not None:
        raise LoadError(f"base_model is for a LoRA adapter, and {checkpoint} has no {_CONFIG}")
    return checkpoint


@dataclass(frozen=True)
class _SameFiles:
    """A checkpoint that equals any other with the same config and tokenizer files, as a key for caches."""

    checkpoint: Checkpoint = field(compare=False)
    digest: str

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "_SameFiles":
        files = [file for file in support_files(checkpoint.folder) if file.name != _CONFIG]
        return cls(checkpoint, digest_files(files))


@lru_cache(maxsize=4)
def _shared_tokenizer(files: _SameFiles, rebuilt: bool) -> PreTrainedTokenizerBase:
    """Reads a tokenizer once for all the adapters that have it, as it is most of the work of opening one."""
    tokenizer = files.checkpoint.load_tokenizer(rebuilt=rebuilt)
    if hasattr(tokenizer, "backend_tokenizer"):
        share(tokenizer.backend_tokenizer)
    return tokenizer


@lru_cache(maxsize=4)
def _shared_config(files: _SameFiles) -> PreTrainedConfig:
    return files.checkpoint.load_config()


class LoraCheckpoint(Checkpoint):
    """A checkpoint with the adapter's name and head, and the base's folder, config and other tensors."""

    def __init__(self, saved: Checkpoint, base_model: str | None = None) -> None:
        self._saved = saved
        self.path, self.revision = saved.path, saved.revision
        self._settings = read_json_object(saved.folder / _CONFIG)
        self._named_base = self._settings.get(_BASE_KEY)
        if base_model:
            self._settings[_BASE_KEY] = base_model
        self._check_settings()
        self.adapter_task = self._settings.get("task_type")
        self._base = self._open_base("base_model" if base_model else f"the {_CONFIG} of {self}")
        self.folder = self._base.folder

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        stored = self._saved.tensors
        whole = {name.removeprefix(_WRAPPER): stored[name] for name in stored if not _FACTOR.fullmatch(name)}
        if unknown := [name for name in whole if name.partition(".")[0] not in _HEADS or "lora_" in name]:
            raise LoadError(
                f"{self} has tensors that were not understood: {name_some(unknown)}. Only LoRA on a "
                f"decoder's linear layers, and a whole head, can be served as they are; {_ADVICE}"
            )
        return {**self._base.tensors, **whole}

    @cached_property
    def digest(self) -> str:
        return digest_of([self._base.digest, self._saved.digest])

    def has_changed(self) -> bool:
        return self._base.has_changed() or self._saved.has_changed()

    @property
    def backbone_digest(self) -> str:
        return self._base.digest

    @property
    def saved_by_trl(self) -> bool:
        return self._saved.saved_by_trl

    @property
    def made_from(self) -> str:
        """The base as the adapter names it, wherever it is now."""
        return str(self._named_base or self._base.path)

    @property
    def base_path(self) -> str:
        return self._base.path

    def load_config(self) -> PreTrainedConfig:
        return copy.deepcopy(self._config)

    @cached_property
    def _config(self) -> PreTrainedConfig:
        """The base's config. Its pad token, which decides where a score is read, is the one trainers take."""
        config = copy.deepcopy(_shared_config(_SameFiles.of(self._base)))
        text = config.get_text_config()
        unset = getattr(text, "pad_token_id", None) is None
        if self._saved.has_tokenizer or (unset and self._base.has_tokenizer):
            pad_id = self.load_tokenizer().pad_token_id
            if pad_id is not None and pad_id < text.vocab_size:
                text.pad_token_id = pad_id
        return config

    def load_tokenizer(self, *, rebuilt: bool = False) -> PreTrainedTokenizerBase:
        """Returns a tokenizer with a template of its own, and a backend that other adapters share."""
        return copy.copy(_shared_tokenizer(self._tokenizer_files, rebuilt))

    @cached_property
    def _tokenizer_files(self) -> _SameFiles:
        return _SameFiles.of(self._saved if self._saved.has_tokenizer else self._base)

    def check_adapter(self) -> None:
        self._factors()

    def load_adapter(self) -> Adapter:
        return Adapter(self._factors())

    def _factors(self) -> dict[str, tuple[Tensor, Tensor]]:
        layers, stored = {}, dict(map_tensors(self._saved.tensors.values()))
        factors = filter(None, map(_FACTOR.fullmatch, self._saved.tensors))
        for stem, layer in {each[0].rpartition(".lora_")[0]: each["layer"] for each in factors}.items():
            names = f"{stem}.lora_A.weight", f"{stem}.lora_B.weight"
            if missing := [name for name in names if name not in self._saved.tensors]:
                raise LoadError(f"{self} lacks {missing[0]}")
            down, up = (self.as_float32(name, stored[name].clone(), "cpu") for name in names)
            if down.ndim != 2 or up.ndim != 2 or len(down) != up.shape[1]:
                raise LoadError(
                    f"{self} has LoRA factors for {layer} that are not a linear layer's; {_ADVICE}"
                )
            if ".experts." in layer:
                raise LoadError(f"{self} has LoRA on experts, such as {layer}; {_ADVICE}")
            scale = self._scale(stem.removeprefix(_WRAPPER), rank=len(down))
            layers[layer.removeprefix(TEXT_PART)] = down, up * scale
        if not layers:
            raise LoadError(f"{self} has an {_CONFIG} but no LoRA weights")
        return layers

    def _scale(self, layer: str, rank: int) -> float:
        patterns = self._settings.get("alpha_pattern") or {}
        matching = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", layer))
        alpha = next(matching, self._settings["lora_alpha"])
        return float(alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank))

    def _check_settings(self) -> None:
        for key, value in self._settings.items():
            if value and key not in _ANY_VALUE and value not in _SOME_VALUES.get(key, ()):
                raise LoadError(f"{self} has {key} set to {value!r:.80}, which is not supported; {_ADVICE}")
        for key, kind in ((_BASE_KEY, (str,)), ("lora_alpha", (int, float))):
            if not (isinstance(self._settings.get(key), kind) and self._settings[key]):
                raise LoadError(f"the {_CONFIG} of {self} does not give {key}")

    def _open_base(self, named_by: str) -> Checkpoint:
        path, revision = self._settings[_BASE_KEY], self._settings.get("revision")
        try:
            base = Checkpoint(path, None if Path(path).expanduser().is_dir() else revision)
        except LoadError as error:
            advice = (
                "" if named_by == "base_model" else ". If it has moved, set base_model to where it is now"
            )
            raise LoadError(f"the base that {named_by} names cannot be used: {error}{advice}") from error
        if (base.folder / _CONFIG).is_file():
            raise LoadError(f"the base of {self}, {base}, holds an adapter of its own; {_ADVICE}")
        return base
