"""The base class of kinds whose score comes from a trained head at one position. They can give novelty."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from rewardserve.models.checkpoints.digests import digest_of
from rewardserve.models.checkpoints.families.base import HeadFamily
from rewardserve.models.checkpoints.novelty.file import NoveltyFile, Origin
from rewardserve.models.checkpoints.novelty.measure import StateSummary
from rewardserve.models.config.settings import ModelSettings
from rewardserve.models.core.errors import ItemError, LoadError
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Pair
from rewardserve.models.engine.backbone import HeadLoader
from rewardserve.models.engine.inputs import Head, HeadOutput
from rewardserve.models.kinds.base.backbone_kind import BackboneKind, Item, prepared_family
from rewardserve.models.kinds.base.kind import Config, Reward, reduce_each
from rewardserve.models.runtime.resources import Resources

logger = logging.getLogger(__name__)

_FEW_HELD_OUT = 30
_TURNS = [
    {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)
]
_TOOL = {"type": "function", "function": {"name": "f", "description": "g", "parameters": {"type": "object"}}}
_SAMPLE_PAIRS: tuple[dict[str, Any], ...] = (
    {"messages": _TURNS[:2]},
    {"messages": _TURNS},
    {"messages": [{"role": "system", "content": "e"}, *_TURNS[:2]]},
    {"messages": _TURNS[:2], "tools": [_TOOL]},
)
"""Novelty files hold a digest of these pairs' ids, so a change to them needs a new version of the format."""


class StateReader(Protocol):
    """Computes something more from the states that a head reads, in the same pass."""

    @property
    def columns(self) -> int: ...

    def load(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        """Returns a function from states [n, width] to [n, columns], which treats each row alone."""

    def details(self, row: HeadOutput) -> dict[str, Any]:
        """Turns the columns of the row at which the score was read into details."""


@dataclass(frozen=True)
class NoveltyReader:
    """Computes each state's excess distance on the device, and reports it as a novelty."""

    summary: StateSummary
    columns: int = 1

    def load(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        return self.summary.landmarks.measure(device)

    def details(self, row: HeadOutput) -> dict[str, Any]:
        return {"novelty": self.summary.novelty(float(row[0]))}


class ScoreHeadKind(BackboneKind[Config, Item]):
    """A kind that calls `load_score_head`, gives its inputs `_head`, and scores their last positions."""

    def __init__(self, settings: ModelSettings, resources: Resources) -> None:
        self._novelty = _read_novelty(settings) if settings.novelty else None
        self._reader: StateReader | None = None
        super().__init__(settings, resources)

    @classmethod
    def prepare(cls, settings: ModelSettings) -> ModelSettings:
        settings = super().prepare(settings)
        if settings.novelty is None:
            return settings
        origin = cls.origin(settings)
        settings = replace(settings, novelty=str(Path(settings.novelty).expanduser().resolve()))
        file = _read_novelty(settings)
        _require_origin(file.origin, origin, settings)
        for note in _novelty_notes(file, settings):
            logger.warning("%s: %s", settings.name, note)
        return replace(settings, novelty_digest=file.digest)

    @classmethod
    def origin(cls, settings: ModelSettings) -> Origin:
        """Names all that decides which state the head reads for a pair. `settings` have been prepared.

        The format is known by the ids that it gives, so that two ways of asking for one format agree.
        """
        family = cast(HeadFamily, prepared_family(settings))
        if family.whole_classifier:
            raise LoadError(
                f"novelty needs the hidden state that the head reads, and {family.checkpoint} is an encoder "
                "or another classifier that gives only its logits"
            )
        encoder = cls._configured_encoder(family, replace(settings, max_length=None, max_characters=None))

        def input_of(fields: dict[str, Any]) -> object:
            try:
                ids = encoder.encode(Pair.parse({**fields, "reference": "r"}), Options()).token_ids
            except ItemError:
                return None
            return ids[: family.read_position(ids) + 1] if cls.skips_padding else ids

        inputs = digest_of([*map(input_of, _SAMPLE_PAIRS)])
        return Origin(family.checkpoint.digest, inputs, settings.engine.quantization)

    def load_score_head(self, load: HeadLoader) -> Head:
        """Sets `_head`, which may give more columns than the checkpoint's head. Returns that head alone."""
        self._head = self._head_alone = self.load_head(load)
        if self._novelty:
            self.read_states(NoveltyReader(self._novelty.summary))
        return self._head_alone

    def read_states(self, reader: StateReader) -> None:
        """Puts the reader's details in every reward. It must be called before anything is scored."""
        self._reader = reader
        self._head = self.load_head(partial(_beside, self._head_alone, reader))

    def stand_in_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Gives any value for each option that a call needs and lacks. It decides the score, but no state."""
        return {}

    def reduce_outputs(
        self,
        reduce: Callable[[Item, HeadOutput], Reward],
        items: Sequence[Item],
        outputs: Sequence[HeadOutput | ItemError],
    ) -> list[Reward | ItemError]:
        """Gives `reduce` the head's own columns, and adds the details that come from the others."""
        if (reader := self._reader) is None:
            return reduce_each(reduce, items, outputs)

        def with_details(item: Item, output: HeadOutput) -> Reward:
            return self.with_state_details(reduce(item, output[:, : -reader.columns]), output)

        return reduce_each(with_details, items, outputs)

    def with_state_details(self, reward: Reward, output: HeadOutput) -> Reward:
        if self._reader is None:
            return reward
        added = self._reader.details(output[-1, -self._reader.columns :])
        return Reward(reward.score, reward.raw, {**reward.details, **added})

    def identity(self) -> dict[str, Any]:
        decides_scores = any(each.reads_novelty for each in self.settings.transforms)
        return {**super().identity(), **({"novelty": self.settings.novelty_digest} if decides_scores else {})}

    def describe(self) -> dict[str, Any]:
        described = super().describe()
        if self._novelty is None:
            return described
        notes = [*described["notes"], *_novelty_notes(self._novelty, self.settings)]
        return {**described, "novelty": self.settings.novelty, "notes": notes}


def score_head_kind(kind: type[Any]) -> type[ScoreHeadKind[Any, Any]]:
    """Returns the kind, or raises LoadError if it cannot give novelty."""
    if not issubclass(kind, ScoreHeadKind):
        raise LoadError(
            f"novelty is for a model that reads a trained head at one position, and a {kind.name} model does "
            "not; of a model that is made of others, give each member its own"
        )
    return kind


def _beside(head: Head, reader: StateReader, device: torch.device) -> Head:
    read = reader.load(device)
    return lambda states, next_ids: torch.cat([head(states, next_ids), read(states)], 1)


def _read_novelty(settings: ModelSettings) -> NoveltyFile:
    file = NoveltyFile.read(Path(str(settings.novelty)))
    if settings.novelty_digest not in (None, file.digest):
        raise LoadError(f"{settings.novelty} has changed since it was prepared; start again")
    return file


def _require_origin(stored: Origin, origin: Origin, settings: ModelSettings) -> None:
    if stored.files != origin.files:
        difference = "its weights, adapter, config or tokenizer differ"
    elif stored.inputs != origin.inputs:
        difference = "its chat template, system prompt, special tokens, pad token or kind give other inputs"
    else:
        return
    raise LoadError(
        f"{settings.novelty} was made for another model than {settings.name}: {difference}. "
        "Make a new file with rewardserve calibrate --novelty"
    )


def _novelty_notes(file: NoveltyFile, settings: ModelSettings) -> list[str]:
    notes = []
    if (count := len(file.summary.held_out)) < _FEW_HELD_OUT:
        notes.append(
            f"Its novelty file holds out only {count} pair(s), so much usual data can look novel; "
            "calibrate it on more prompts."
        )
    if (made_with := file.origin.quantization) != settings.engine.quantization:
        notes.append(
            f"Its novelty file was made with quantization {made_with}, and it runs with "
            f"{settings.engine.quantization}. That can shift every novelty; calibrate it as it is served."
        )
    return notes
