"""Turns a trainer's rollouts into pairs."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict

from rewardserve.clients.columns import PAIR_FIELDS, WHOLE_FORMS, given_fields, label_fields
from rewardserve.clients.rollouts import is_relative, partial_group_message
from rewardserve.clients.schemas import RequestOptions, group_of
from rewardserve.models.core.errors import ItemError
from rewardserve.models.core.pairs import Refused
from rewardserve.models.core.results import Scores
from rewardserve.models.text.policy.reader import PolicyReader
from rewardserve.serve.errors import ServiceError
from rewardserve.serve.service.policy import Policy

logger = logging.getLogger(__name__)

Rollout = Mapping[str, Any]

_PASSED_ON = ("id", "group", "task", "finished")
"""The fields that our trainer hooks add to a rollout. A trainer's other fields may mean anything."""
_WARN_EVERY_SECONDS = 600
_warned_at: dict[str, float] = {}


class TrainerRequest(RequestOptions):
    """A trainer's request body. Its next release may send more fields, so unknown ones are ignored."""

    model_config = ConfigDict(extra="ignore")

    pairs: list[Any] | None = None
    """Our Python hooks send an object for each rollout here, in place of the trainer's fields."""


@dataclass(frozen=True)
class Trainer:
    """The format of one trainer's rollouts, and how long that trainer can wait."""

    parse: Callable[[Rollout, PolicyReader | None], dict[str, Any]]
    """Returns the pair fields that hold a rollout's text, or raises ItemError."""
    queue_seconds: float
    """A request waits this long for admission, which must be less than the trainer's own timeout."""

    def pair(self, rollout: object, policy: Policy | None) -> dict[str, Any]:
        """Makes a rollout's pair. A bad rollout gives one that fails alone, so that `on_error` covers it."""
        known: dict[str, Any] = {}
        try:
            if not isinstance(rollout, Mapping):
                raise ItemError("invalid_pair", f"a rollout must be an object, not {type(rollout).__name__}")
            if rollout.get("prompt") is not None:
                known["group"] = group_of(rollout["prompt"])
            known |= {name: rollout[name] for name in _PASSED_ON if rollout.get(name) is not None}
            known |= (fields := _fields_of(rollout))
            if any(name in fields for name in WHOLE_FORMS):
                return known
            return {**known, **self.parse(rollout, policy.reader if policy else None), **fields}
        except ItemError as error:
            refused = Refused(known)
            refused.error = error
            return refused


def _fields_of(rollout: Rollout) -> dict[str, Any]:
    try:
        return label_fields(rollout.get("label")) | given_fields(rollout.get(PAIR_FIELDS))
    except (ValueError, RecursionError) as error:
        raise ItemError("invalid_pair", str(error)) from None


def text_in(rollout: Rollout, name: str) -> str:
    if not isinstance(value := rollout.get(name), str):
        found = "missing or null" if value is None else type(value).__name__
        raise ItemError("invalid_pair", f"{name} must be a string, and is {found}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ItemError("invalid_pair", f"{name} is not valid Unicode: it has a lone surrogate") from None
    return value


def refuse_partial_groups(result: Scores, why_partial: str) -> None:
    """Withholds scores that are relative to whichever part of a group came in one request."""
    if any(map(is_relative, result.details)):
        raise ServiceError("unsupported", partial_group_message(result.model, why_partial))


def log_what_trainers_miss(result: Scores, policy: Policy | None) -> None:
    """Logs doubtful rewards now and then. Trainers read only the number, so nobody would learn of them."""
    if policy is None:
        _warn("as_text", "with no policy_tokenizer, rollouts are scored in the policy's template")
    for error in filter(None, (details.get("error") for details in result.details)):
        _warn(error["code"], f"a rollout got the on_error reward, for {error['code']}")


def _warn(cause: str, message: str) -> None:
    now = time.monotonic()
    if cause not in _warned_at or now - _warned_at[cause] > _WARN_EVERY_SECONDS:
        _warned_at[cause] = now
        logger.warning(message)
