"""Joins a fitted head to its backbone, as a folder that rewardserve and plain transformers both load."""

import copy
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from rewardserve.models.checkpoints.checkpoint import Checkpoint
from rewardserve.models.checkpoints.families import fitted, open_family
from rewardserve.models.checkpoints.families.base import Family
from rewardserve.models.checkpoints.families.classifier import Classifier, NamedClassifier
from rewardserve.models.checkpoints.families.language_model import LanguageModel
from rewardserve.models.checkpoints.files import support_files
from rewardserve.models.checkpoints.fitted_head import FittedHead
from rewardserve.models.checkpoints.lora import LoraCheckpoint
from rewardserve.models.checkpoints.pretrained import build_skeleton
from rewardserve.models.config.settings import FORMAT_KEYS, ModelSettings
from rewardserve.models.core.errors import LoadError

HEAD_FILE = "fit.safetensors"
NOVELTY_FILE = "fit.novelty"
"""It is not named *.safetensors, since some loaders take every such file for the model's weights."""
_FITTABLE_FAMILIES = (
    "language-model",
    "classifier",
    "demo",
    "fitted",
    "fitted-ensemble",
    "fitted-objectives",
)
_NOT_COPIED = ("config.json", "generation_config.json")


def open_base(settings: ModelSettings) -> Family:
    """Opens the backbone to fit on, set to write its inputs exactly as the fitted model will."""
    if settings.path is None:
        raise LoadError(f"{settings.name} has no checkpoint to fit a head on")
    chosen = {key: getattr(settings, key) for key in FORMAT_KEYS}
    chosen["system_prompt"] = settings.kind_settings.get("system_prompt")
    if given := [key for key, value in chosen.items() if value is not None]:
        raise LoadError(
            f"{given[0]} does not go with fit, as the fitted model would not keep it; "
            "put any system prompt in the rows, and any template in the base's folder"
        )
    found = open_family(settings.path, settings.revision, settings.layout, or_language_model=True)
    if isinstance(found.checkpoint, LoraCheckpoint):
        raise LoadError(f"{found.checkpoint} is an adapter; merge it into its base, and fit on that")
    if found.checkpoint.saved_format:
        raise LoadError(f"{found.checkpoint} was saved quantized; fit on the unquantized checkpoint")
    if isinstance(found, NamedClassifier | LanguageModel):  # Any recipe is for the head that is replaced.
        found = (LanguageModel if isinstance(found, LanguageModel) else Classifier)(found.checkpoint)
    if found.name not in _FITTABLE_FAMILIES or found.whole_classifier:
        raise LoadError(
            f"a head is fitted on a causal language model or a decoder classifier, and {found.checkpoint} "
            f"is {'an encoder' if found.whole_classifier else f'of the {found.name} family'}"
        )
    classifier = _classifier(found, ["reward"])
    backbone = f"{classifier.base_model_prefix}."
    if [name for name in classifier.state_dict() if not name.startswith(backbone)] != ["score.weight"]:
        raise LoadError(f"transformers has no classifier with a linear head for {found.config.model_type}")
    base = type(found)(found.checkpoint)
    base.tokenizer = base.checkpoint.load_tokenizer()  # Even if the base's own head was fitted with another.
    base.choose_special_tokens(not base.tokenizer.chat_template)
    return base


def save_fitted(base: Family, head: FittedHead, folder: Path, add_files: Callable[[Path], None]) -> None:
    """Writes the folder whole or not at all. The backbone keeps its dtype, and the head is in float32.

    `add_files` is given the finished model's folder, before that takes its place.
    """
    model = _classifier(base, head.card["labels"])
    setattr(model.config, fitted.CONFIG_KEY, {"version": head.version, "heads": head.card["heads"]})
    setattr(model, model.base_model_prefix, base.load_model(dtype="auto"))
    model.get_submodule("score").weight = torch.nn.Parameter(head.weight.float())
    try:
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}-") as scratch:
            model.save_pretrained(unfinished := Path(scratch, "model"))
            for file in support_files(base.checkpoint.folder):
                if file.name not in _NOT_COPIED:
                    copied = unfinished / file.relative_to(base.checkpoint.folder)
                    copied.parent.mkdir(exist_ok=True)
                    shutil.copyfile(file, copied)
            _save_tokenizer_if_rebuilt_wrongly(base.checkpoint, unfinished)
            head.write(unfinished / HEAD_FILE)
            add_files(unfinished)
            unfinished.replace(folder)
    except OSError as error:
        raise LoadError(f"{folder} cannot be written: {error.strerror or error}") from error


def _save_tokenizer_if_rebuilt_wrongly(checkpoint: Checkpoint, folder: Path) -> None:
    """Names the class that follows tokenizer.json, so that plain transformers gives the head its ids too."""
    tokenizer = checkpoint.load_tokenizer()
    if type(tokenizer) is not type(checkpoint.load_tokenizer(rebuilt=True)):
        tokenizer.save_pretrained(folder)


def _classifier(base: Family, labels: Sequence[str]) -> PreTrainedModel:
    config = copy.deepcopy(base.config)
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: index for index, label in enumerate(labels)}
    config.problem_type = None
    return copy.deepcopy(build_skeleton(AutoModelForSequenceClassification, config, base.checkpoint))
