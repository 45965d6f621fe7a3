"""Settles, once for all replicas, exactly what they will load."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rewardserve.models.errors import LoadError, RewardError
from rewardserve.serve.settings import Catalog

if TYPE_CHECKING:
    from rewardserve.models.model import RewardModel
    from rewardserve.models.settings import ModelSettings


@dataclass(frozen=True)
class Plan:
    pickled_models: bytes
    """Kept opaque, like the late imports here, so that the processes that pass it on never import torch."""
    default: str | None
    gpus: int
    """For each replica."""

    @classmethod
    def settle(cls, catalog: Catalog) -> "Plan":
        """Checks and downloads every model, without loading any weights."""
        from rewardserve.models.loading import prepare

        models = _parse(catalog)
        for index, model in enumerate(models):
            with _blaming(f"model {model.name}" if len(models) > 1 else None):
                models[index] = prepare(model)
        return cls(pickle.dumps(models), catalog.default, max(map(_gpus, models)))

    def load(self) -> list["RewardModel"]:
        from rewardserve.models.loading import build
        from rewardserve.models.resources import Resources

        models, resources = [], Resources()
        for settings in pickle.loads(self.pickled_models):
            with _blaming(f"cannot load {settings.name}"):
                models.append(build(settings, resources))
        return models


def _parse(catalog: Catalog) -> list["ModelSettings"]:
    from rewardserve.models.settings import ModelSettings

    models = []
    for index, entry in enumerate(catalog.models):
        with _blaming(f"models[{index}]" if len(catalog.models) > 1 else None):
            models.append(ModelSettings.parse(entry))
    names = [model.name for model in models]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise LoadError(f"two models are named {repeated[0]!r}; give each its own `name`")
    if catalog.default is not None and catalog.default not in names:
        raise LoadError(f"default is {catalog.default!r}, but the models are: {', '.join(names)}")
    return models


def _gpus(model: "ModelSettings") -> int:
    """Ray numbers a replica's cards from 0, so one that uses `cuda:N` must hold those below N too."""
    device, _, index = model.engine.device.partition(":")
    return int(index or 0) + model.engine.gpus if device == "cuda" else 0


@contextmanager
def _blaming(place: str | None) -> Iterator[None]:
    """Turns any failure into one plain message that says where it arose."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, RewardError) else f"{type(error).__name__}: {error}"
        raise LoadError(f"{place}: {cause}" if place else cause) from error
