"""Helpers that the trainer adapters share."""

import logging
import math
import os
import time
from typing import Any

from rewardserve.clients._internal.splitting import is_relative as is_relative
from rewardserve.clients.client import ClientSettings
from rewardserve.clients.columns import cell as cell
from rewardserve.clients.columns import task_of as task_of
from rewardserve.clients.errors import ClientError
from rewardserve.clients.schemas import ScoreReply
from rewardserve.clients.schemas import group_of as group_of

logger = logging.getLogger("rewardserve.clients")

CLIENT_DEFAULTS: ClientSettings = {"startup_timeout": 900.0}
"""A trainer's first call comes after minutes of loading, and may find the server restarting."""

_WARN_EVERY_SECONDS = 600
_warned_at: dict[str, float] = {}


def hook_settings() -> ClientSettings:
    """Gives the settings for a hook that is named on a command line, and so can be given no arguments."""
    follows = os.environ.get("REWARDSERVE_ALLOW_MODEL_CHANGE", "").lower() in ("1", "true", "yes")
    return CLIENT_DEFAULTS | {"allow_model_change": follows}


def id_of(value: Any) -> str | int | None:
    """Converts an id to a type that the server takes, since an id must never cost a rollout its reward."""
    return value if type(value := cell(value)) is int else task_of(value)


def refuse_partial_groups(reply: ScoreReply, why_partial: str) -> None:
    """Raises if a model graded rollouts against their group, for a call that may not hold all of it."""
    if any(is_relative(details.model_extra) for details in reply.details):
        raise ClientError(partial_group_message(reply.model, why_partial))


def partial_group_message(model: str, why_partial: str) -> str:
    return f"{model} needs all of a prompt's rollouts in one call, to grade them together, but {why_partial}"


def warn_of_failures(reply: ScoreReply) -> None:
    """Logs why items failed, since the trainer takes only the number and its log is the one people read."""
    now = time.monotonic()
    for details in reply.details:
        if (error := details.error) and now - _warned_at.get(error.code, -math.inf) > _WARN_EVERY_SECONDS:
            _warned_at[error.code] = now
            logger.warning("a rollout got the on_error reward, for %s: %s", error.code, error.message)
