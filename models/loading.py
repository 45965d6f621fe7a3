"""From settings to a model that scores."""

import os
from dataclasses import replace
from typing import Any

from rewardserve.models.errors import LoadError
from rewardserve.models.kinds import kind_named
from rewardserve.models.kinds.backbone_kind import layout_of
from rewardserve.models.model import RewardModel
from rewardserve.models.resources import Resources
from rewardserve.models.settings import ModelSettings


def load(path: str | os.PathLike[str], **settings: Any) -> RewardModel:
    """Loads a hub name, a folder, or `demo`. `settings` are a model's keys in a settings file."""
    return build(ModelSettings.parse({"path": path, **settings}))


def prepare(settings: ModelSettings) -> ModelSettings:
    """Downloads and checks all that it can without loading weights, and leaves nothing to be decided.

    Every model built from the result, in whichever process, has the same fingerprint.
    """
    try:
        if settings.kind is None:
            layout = layout_of(settings)
            settings = replace(settings, kind=layout.kind, revision=layout.checkpoint.revision)
        return kind_named(str(settings.kind)).prepare(settings)
    except OSError as error:
        raise LoadError(f"{settings.name} cannot be read: {error}") from error


def build(settings: ModelSettings, resources: Resources | None = None) -> RewardModel:
    if settings.digest is None:
        settings = prepare(settings)
    resources = resources or Resources()
    kind = kind_named(str(settings.kind))(settings, resources)
    resources.built[settings.name] = kind
    return RewardModel(kind)
