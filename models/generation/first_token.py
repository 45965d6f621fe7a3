"""Reads the odds of yes from an endpoint's log-probabilities, which cover only its likeliest tokens."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from rewardserve.models.config.transforms import sigmoid
from rewardserve.models.core.errors import ModelFault, UnavailableError
from rewardserve.models.generation.base import CUT_OFF, Completion, EndpointSettings, GenerationSettings

VERSION = 1
"""This is in the fingerprint of a verifier on an endpoint. Raise it when any reply is read differently."""

_MOST_LISTED = 20
"""The most tokens that OpenAI lists, and vLLM by default."""
_MOST_DOUBT = 0.01
"""A probability is given only if the tokens that were not listed could not move it by more than this."""
_LEAST_ANSWERING = 0.1
_ROUNDING = 1e-7
"""Log-probabilities come as float32, so a smaller remainder of the probability cannot be seen."""


def generation_settings(settings: EndpointSettings) -> GenerationSettings:
    """Asks for one token at temperature 1, since some servers scale log-probabilities by the temperature."""
    given = {name: getattr(settings, name) for name in EndpointSettings.names()}
    given["extra_body"] = {"logprobs": True, "top_logprobs": _MOST_LISTED, **(settings.extra_body or {})}
    return GenerationSettings(**given, max_new_tokens=1, temperature=1.0)


def require_listed(sample: Completion) -> None:
    """Raises ModelFault for a refused, filtered or empty reply, and UnavailableError for a bare one."""
    if sample.why_unfinished != CUT_OFF:
        raise _unreadable(f"the verifier's reply {sample.why_unfinished}")
    if sample.finished and not (sample.text or sample.first_token):
        raise _unreadable("the verifier's reply is empty")
    if not sample.first_token:
        message = "the endpoint gives no log-probabilities, which a verifier needs; use kind: judge with it"
        raise UnavailableError("endpoint_failed", message)


def log_odds(
    sample: Completion, yes_tokens: Collection[object], no_tokens: Collection[object] | None, *, exact: bool
) -> tuple[float, list[str]]:
    """Sets yes against no, or against all other tokens, and adds any warnings. Raises ModelFault.

    If no token of one side is listed, that side gets the most that it can have, unless `exact` forbids it.
    """
    require_listed(sample)
    listed = [(token, log_prob) for token, log_prob in sample.first_token if log_prob != -math.inf]
    if not (listed and all(log_prob < 1 for _, log_prob in listed)):
        raise _unreadable("the endpoint gave numbers that are not log-probabilities")
    unlisted = math.log(max(_ROUNDING, 1 - math.fsum(math.exp(log_prob) for _, log_prob in listed)))
    yes = [log_prob for token, log_prob in listed if token in yes_tokens]
    if no_tokens is None:
        no = [unlisted, *(log_prob for token, log_prob in listed if token not in yes_tokens)]
    else:
        no = [log_prob for token, log_prob in listed if token in no_tokens]
    likeliest = f"{max(listed, key=lambda one: one[1])[0]!r:.40}"
    if yes and no:
        is_answer = _total([*yes, *no]) > math.log(_LEAST_ANSWERING)
        return _total(yes) - _total(no), [] if is_answer else [f"the model would rather begin {likeliest}"]
    side = "neither yes nor no is" if not (yes or no) else "no is not" if yes else "yes is not"
    problem = f"{side} among the {len(listed)} likeliest tokens, of which the first is {likeliest}"
    missing = len(no_tokens or ()) if yes else len(yes_tokens)
    ceiling = min(unlisted, min(log_prob for _, log_prob in listed) + math.log(missing))
    if exact or not (yes or no) or sigmoid(-(lead := _total(yes or no) - ceiling)) > _MOST_DOUBT:
        raise _unreadable(problem)
    return lead if yes else -lead, [f"{problem}, so the score may be off by up to {sigmoid(-lead):.1g}"]


def _total(log_probs: Sequence[float]) -> float:
    return float(np.logaddexp.reduce(log_probs))


def _unreadable(problem: str) -> ModelFault:
    return ModelFault("unreadable_verdict", problem)
