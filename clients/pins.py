"""Holds each model to the first fingerprint that was seen for it."""

import logging

from rewardserve.clients.encoding import Fields
from rewardserve.clients.errors import ModelChanged
from rewardserve.clients.schemas import ModelsReply

logger = logging.getLogger("rewardserve.clients")


class Pins:
    """It takes no lock, which a fork could leave held: `setdefault` lets only one first reply win."""

    def __init__(self, allow_change: bool) -> None:
        self.allow_change = allow_change
        self._seen: dict[str | None, str] = {}
        """By the model's name, and under None for calls that name none."""

    def by_name(self) -> dict[str, str]:
        return {name: pinned for name, pinned in self._seen.copy().items() if name is not None}

    def expected(self, options: Fields) -> str | None:
        pinned = None if self.allow_change else self._seen.get(options.get("model"))
        return options.get("expect_fingerprint") or pinned

    def check(self, options: Fields, model: str, fingerprint: str) -> None:
        stated = options.get("expect_fingerprint")
        if stated and stated != fingerprint:
            raise model_changed(model, fingerprint, stated)
        for name in (model, options.get("model")):
            if (pinned := self._seen.setdefault(name, fingerprint)) == fingerprint:
                continue
            if not (stated or self.allow_change):
                raise model_changed(model, fingerprint, pinned)
            self._seen[name] = fingerprint
            if name is not None:
                logger.warning("the fingerprint of %s has changed from %s to %s", model, pinned, fingerprint)

    def check_listed(self, options: Fields, served: ModelsReply) -> None:
        """`options` apply to the model that they choose, and the others are only pinned."""
        chosen = options.get("model") or served.default
        for model in served.models:
            is_chosen = model.name == chosen or (chosen is None and len(served.models) == 1)
            self.check(options if is_chosen else {"model": model.name}, model.name, model.fingerprint)


def model_changed(model: str, found: str, expected: str) -> ModelChanged:
    return ModelChanged(409, "fingerprint_mismatch", f"{model} has fingerprint {found}, not {expected!r}")
