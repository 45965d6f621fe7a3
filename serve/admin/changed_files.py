"""Builds prepared models from files that a trainer may overwrite at any time."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from rewardserve.models.config.settings import ModelSettings
from rewardserve.models.core.errors import LoadError
from rewardserve.models.hosting import Inventory
from rewardserve.models.kinds.base.kind import Kind
from rewardserve.models.loading import build_all, prepare
from rewardserve.models.model import RewardModel
from rewardserve.models.remote import remote_kinds
from rewardserve.models.runtime.resources import Resources
from rewardserve.serve.admin.follower import VersionUnavailable
from rewardserve.serve.config.scaling import ReplicaShape
from rewardserve.serve.engines.pool import EnginePool

logger = logging.getLogger(__name__)


def build_unchanged(models: Sequence[ModelSettings], resources: Resources) -> dict[str, RewardModel]:
    """Builds the models, or raises VersionUnavailable if their files change before it has finished."""
    try:
        return build_all(models, resources)
    except LoadError:
        if not (changed := _changed(models)):
            raise
    raise VersionUnavailable(
        f"the files of {changed} have changed since the server read them; once they are complete, "
        "reload or restart the server"
    )


def kinds_on_engines(
    inventory: Inventory, pool: EnginePool, resources: Resources, shape: ReplicaShape
) -> list[Kind[Any, Any]]:
    """Builds a front end's side of an engine's models. It needs no files if the engine tokenizes."""
    try:
        return remote_kinds(inventory, pool.send, resources, tokenize_here=shape.sends_token_ids)
    except LoadError:
        if not (changed := _changed([model.settings for model in inventory.models])):
            raise
    logger.warning("the files of %s have changed, so its engine tokenizes for this front end", changed)
    return remote_kinds(inventory, pool.send, resources, tokenize_here=False)


def _changed(models: Sequence[ModelSettings]) -> str | None:
    """Names a prepared model whose files are no longer what they were, if there is one."""
    for model in models:
        with suppress(Exception):  # A file that is half written can fail in any way.
            if model.digest is None or prepare(model).digest == model.digest:
                continue
        return model.name
    return None


def close_all(models: Mapping[str, RewardModel]) -> None:
    for model in models.values():
        model.close()
