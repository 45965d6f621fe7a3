"""Pins each model to the first fingerprint that was seen for it, so that a reward cannot change unnoticed."""

import logging
from collections.abc import Mapping

from rewardserve.clients._encoding import Fields
from rewardserve.clients.errors import ModelChanged
from rewardserve.clients.schemas import ModelsReply

logger = logging.getLogger("rewardserve.clients")


class Pins:
    """The pinned fingerprints. A fork could leave a lock held, so `setdefault` decides between threads."""

    def __init__(self, allow_change: bool) -> None:
        self.allow_change = allow_change
        self._seen: dict[str | None, str] = {}
        """The key is the model's name, or None for calls that name no model."""

    def by_name(self) -> dict[str, str]:
        return {name: pinned for name, pinned in self._seen.copy().items() if name is not None}

    def expected(self, options: Fields) -> str | None:
        """Gives the `expect_fingerprint` to send with a request."""
        pinned = None if self.allow_change else self._seen.get(options.get("model"))
        stated: str | None = options.get("expect_fingerprint")
        return pinned if pinned and (not stated or stated == _model_part(pinned)) else stated

    def check(self, options: Fields, model: str, fingerprint: str) -> None:
        """Pins a reply's fingerprint, or raises `ModelChanged` if another one was pinned or expected."""
        stated = options.get("expect_fingerprint")
        if stated and stated not in (fingerprint, _model_part(fingerprint)):
            raise model_changed(model, fingerprint, stated)
        for name in (model, options.get("model")):
            if (pinned := self._seen.setdefault(name, fingerprint)) == fingerprint:
                continue
            if not (stated == fingerprint or self.allow_change):
                raise model_changed(model, fingerprint, pinned)
            self._seen[name] = fingerprint
            if name is not None:
                logger.warning("the fingerprint of %s has changed from %s to %s", model, pinned, fingerprint)

    def follow(self, fingerprints: Mapping[str, str]) -> None:
        """Pins the fingerprints that a reload gave, in place of all others."""
        policy = next(
            (pinned.partition(".")[2] for pinned in self._seen.copy().values() if "." in pinned), ""
        )
        self._seen = {name: f"{each}.{policy}" if policy else each for name, each in fingerprints.items()}

    def check_listed(self, options: Fields, served: ModelsReply) -> None:
        """Checks the model that `options` choose, and only pins the others."""
        chosen = options.get("model") or served.default
        for model in served.models:
            if model.name == chosen or (chosen is None and len(served.models) == 1):
                self.check(options, model.name, model.fingerprint)
            else:
                self._seen.setdefault(model.name, model.fingerprint)


def _model_part(fingerprint: str) -> str:
    """Removes the policy tokenizer's fingerprint, which a trainer's route adds after a dot."""
    return fingerprint.partition(".")[0]


def model_changed(model: str, found: str, expected: str) -> ModelChanged:
    return ModelChanged(409, "fingerprint_mismatch", f"{model} has fingerprint {found}, not {expected!r}")
