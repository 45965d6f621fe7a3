"""Builds models that score from their settings."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from rewardserve.models.catalog import Catalog
from rewardserve.models.config.settings import ModelSettings
from rewardserve.models.core.errors import LoadError
from rewardserve.models.core.validation import error_context
from rewardserve.models.dependencies import in_build_order
from rewardserve.models.kinds import kind_named, parse_settings
from rewardserve.models.kinds.base.backbone_kind import family_of
from rewardserve.models.kinds.base.kind import Kind
from rewardserve.models.kinds.base.score_head import score_head_kind
from rewardserve.models.kinds.base.scorer import Scorer
from rewardserve.models.model import RewardModel
from rewardserve.models.runtime.resources import Resources


def load(path: str | os.PathLike[str] | None = None, **settings: Any) -> RewardModel:
    """Loads a hub name, a folder, or `demo`. `settings` are a model's keys in a settings file.

    Given such a file (`.yaml` or `.yml`), it loads the model called `name`, or else the default one, with
    those that it is made of. The other `settings` then fill in what the file's checkpoints leave out.
    """
    if isinstance(path, str | os.PathLike) and Path(path).suffix in (".yaml", ".yml"):
        name = settings.pop("name", None)
        return build_last(Catalog.read(Path(path)).filled_in(settings).chosen(name))
    named = {} if path else {"name": settings.get("kind")}
    return build(parse_settings({"path": path, **named, **settings}))


def prepare(settings: ModelSettings) -> ModelSettings:
    """Downloads and checks all that it can without loading weights, and leaves nothing to be decided.

    Every model built from the result, in whichever process, has the same fingerprint.
    """
    try:
        if settings.kind is None:
            family = family_of(settings)
            settings = replace(settings, kind=family.kind, revision=family.checkpoint.revision)
        kind = kind_named(str(settings.kind))
        return (score_head_kind(kind) if settings.novelty else kind).prepare(settings)
    except OSError as error:
        raise LoadError(f"{settings.name} cannot be read: {error}") from error


def prepare_all(models: Sequence[ModelSettings]) -> list[ModelSettings]:
    prepared = []
    for model in models:
        with error_context(f"model {model.name}" if len(models) > 1 else None):
            prepared.append(prepare(model))
    return prepared


def build_kind(settings: ModelSettings, resources: Resources) -> Kind[Any, Any]:
    if settings.digest is None:
        settings = prepare(settings)
    return kind_named(str(settings.kind))(settings, resources)


def adopt(kind: Kind[Any, Any]) -> RewardModel:
    """Makes a model of the kind, which those built later can have as a member."""
    scorer = kind.resources.built[kind.settings.name] = Scorer(kind)
    return RewardModel(scorer)


def build(settings: ModelSettings, resources: Resources | None = None) -> RewardModel:
    with ExitStack() as undo:
        model = undo.enter_context(adopt(build_kind(settings, resources or Resources())))
        model.resources.require_unchanged_files()  # A trainer may save over them at any time.
        undo.pop_all()
    return model


def build_all(models: Sequence[ModelSettings], resources: Resources) -> dict[str, RewardModel]:
    """Builds prepared models, by name. If one fails, none stays loaded."""
    # The longest goes first, so that a shared backbone's start-up check covers all its users.
    longest_first = sorted(models, key=lambda model: -(model.max_length or 0))
    built = {}
    with ExitStack() as undo:
        for settings in in_build_order(longest_first):
            with error_context(f"cannot load {settings.name}"):
                built[settings.name] = undo.enter_context(build(settings, resources))
        undo.pop_all()
    return built


def build_last(models: Sequence[ModelSettings]) -> RewardModel:
    """Builds the last of the models. The others are its members, which live as long as it does."""
    built = build_all(prepare_all(models), Resources())
    last = built.pop(models[-1].name)
    for member in built.values():
        member.close()
    return last
