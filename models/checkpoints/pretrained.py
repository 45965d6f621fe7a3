"""Builds transformers models from a checkpoint, and refuses it where transformers would only warn."""

import copy
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import logging

from rewardserve.models.checkpoints.checkpoint import Checkpoint
from rewardserve.models.checkpoints.hub import first_line
from rewardserve.models.checkpoints.tensors import name_some
from rewardserve.models.core.errors import LoadError

# Saved by some trainers, and never part of a score: an unused output layer or pooler, old buffers, and the
# layers with which Qwen's hybrids predict several tokens at once.
_LEFTOVERS = re.compile(
    r"(^|\.)(lm_head\.(weight|bias)|pooler\.dense\.(weight|bias)|position_ids|inv_freq"
    r"|(attn|attention)\.(masked_)?bias)$|^mtp\."
)


def load_strictly(
    model_class: Any, folder: Path, *, used_elsewhere: Collection[str] = (), **kwargs: Any
) -> PreTrainedModel:
    """Loads a model whose every weight comes from the checkpoint, and that uses every tensor in it."""
    try:
        with _quiet():
            model, report = model_class.from_pretrained(
                None if "state_dict" in kwargs else folder,
                trust_remote_code=False,
                weights_only=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # So that they are reported, and refused below by name.
                **{key: value for key, value in kwargs.items() if value is not None},
            )
    except torch.OutOfMemoryError:
        raise  # The engine knows what to advise.
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        raise LoadError(f"the weights in {folder} cannot be loaded: {first_line(error)}") from error
    unused = {name for name in report["unexpected_keys"] if not _LEFTOVERS.search(name)}
    mismatched = [name for name, *_ in report["mismatched_keys"]]
    faults = {
        "lacks weights, which would be left random": report["missing_keys"],
        "has weights whose shapes disagree with config.json": mismatched,
        "has tensors that were not understood": unused - set(used_elsewhere),
    }
    if found := [f"{fault}: {name_some(names)}" for fault, names in faults.items() if names]:
        raise LoadError(f"{folder} {'; and it '.join(found)}")
    return cast(PreTrainedModel, model.eval().requires_grad_(False))


def build_skeleton(model_class: Any, config: PreTrainedConfig, checkpoint: Checkpoint) -> PreTrainedModel:
    """Builds the model that transformers would, with no memory behind its weights.

    Equal configs get the same object, so copy it before changing it.
    """
    try:
        return _skeleton(model_class, _ConfigKey(config, config.to_json_string(use_diff=False)))
    except Exception as error:  # Each model class trips over a bad config in its own way.
        raise LoadError(f"no model can be built from the config of {checkpoint}: {error}") from error


@dataclass(frozen=True)
class _ConfigKey:
    config: PreTrainedConfig = field(compare=False)
    contents: str


@lru_cache(maxsize=8)
def _skeleton(model_class: Any, key: _ConfigKey) -> PreTrainedModel:
    with torch.device("meta"):
        return cast(
            PreTrainedModel, model_class.from_config(copy.deepcopy(key.config), trust_remote_code=False)
        )


def unknown_tensors(checkpoint: Checkpoint, skeleton: PreTrainedModel, heads: Collection[str]) -> list[str]:
    """Lists the tensors that are neither in `heads` nor the backbone's, with or without its prefix."""
    parts = skeleton.base_model.state_dict()
    roots = {skeleton.base_model_prefix, *(name.partition(".")[0] for name in parts)}
    return [
        name
        for name in checkpoint.tensors
        if not (name.partition(".")[0] in roots or name in heads or _LEFTOVERS.search(name))
    ]


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences transformers' own report, which would list the separately loaded head as unexpected."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
