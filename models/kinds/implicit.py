"""The implicit kind: the reward that tuning such as DPO leaves in a model, from its log-ratio to another."""

import asyncio
import os
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Annotated, Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from rewardserve.models.checkpoints.families.base import Family
from rewardserve.models.checkpoints.reference import foreign_token_ids
from rewardserve.models.config.settings import ModelSettings
from rewardserve.models.core.errors import ItemError, LoadError
from rewardserve.models.core.options import Options, OptionSet
from rewardserve.models.core.pairs import STEP_SEPARATOR, Pair
from rewardserve.models.core.records import Must, Positive, Record, Text
from rewardserve.models.core.results import RenderedInput
from rewardserve.models.core.validation import error_context
from rewardserve.models.kinds.base.backbone_kind import (
    BackboneKind,
    family_of,
    input_details,
    pinned,
    prepared_family,
)
from rewardserve.models.kinds.base.kind import Reward
from rewardserve.models.kinds.logprob import next_token_head, require_language_model, response_input
from rewardserve.models.runtime.call import Call
from rewardserve.models.runtime.resources import Resources
from rewardserve.models.text import Encoded, TextEncoder
from rewardserve.models.text.formats.rollout import RolloutFormat
from rewardserve.models.text.steps import Steps, step_starts, steps_of

Aggregate = Literal["sum", "min"]


@dataclass(frozen=True)
class ImplicitSettings(Record):
    reference_model: Annotated[str | os.PathLike[str], Must("a hub name or a folder", bool)]
    """The model before tuning. If `path` is a LoRA adapter on it, the backbone is loaded only once."""
    beta: Positive = 0.1
    """The scale of the reward."""
    separator: Text | None = None
    """Where a response is split into steps. Without it, only a pair that has `steps` is scored by step."""
    aggregate: Aggregate = "sum"
    """Whether the reward is the sum over the steps, or that of the worst step."""
    reference_revision: str | None = None
    """The reference model's revision on the hub. By default the latest is pinned at the start."""
    reference_digest: str | None = None
    """The digest of the reference model's files, as `/models` shows it. Other files then stop the start."""


@dataclass(frozen=True)
class ImplicitOptions(OptionSet):
    aggregate: Aggregate | None = None
    """Overrides the setting of the same name."""


@dataclass(frozen=True)
class ImplicitItem:
    encoded: Encoded
    bounds: list[int]
    """The response's first token, the first of each later step, and the input's length."""
    steps: Steps | None
    aggregate: str


class Implicit(BackboneKind[ImplicitSettings, ImplicitItem]):
    name = "implicit"
    Settings = ImplicitSettings
    OwnOptions = ImplicitOptions
    reads_fields = ("steps", "finished")

    def __init__(self, settings: ModelSettings, resources: Resources) -> None:
        self._reference = prepared_family(_reference_settings(settings, self.parse_config(settings)))
        super().__init__(settings, resources)
        try:
            self._foreign_ids = foreign_token_ids(self.family, self._reference)
            backbone = resources.acquire(self._reference, settings.engine, self.encoder.max_length)
            self.backbones.append(backbone)
            self._heads = [
                self.load_head(partial(next_token_head, family, settings.engine), each)
                for family, each in zip((self.family, self._reference), self.backbones, strict=True)
            ]
        except BaseException:
            self.close()
            raise

    @classmethod
    def prepare(cls, settings: ModelSettings) -> ModelSettings:
        asked, config = settings.max_length, cls.parse_config(settings)
        settings = super().prepare(settings)
        with error_context("reference_model"):
            unpinned = replace(_reference_settings(settings, config), max_length=asked)
            family = family_of(unpinned)
            cls.check(family, config)
            reference = pinned(unpinned, family)
        if config.reference_digest not in (None, reference.digest):
            raise LoadError(f"the files of {reference.path} do not have the reference_digest that is set")
        if reference.digest == settings.digest:
            raise LoadError(f"reference_model has the files of {settings.path}, so every reward would be 0")
        foreign_token_ids(family_of(settings), family)
        pins = {
            "reference_model": reference.path,
            "reference_revision": reference.revision,
            "reference_digest": reference.digest,
        }
        max_length = min(cast(int, settings.max_length), cast(int, reference.max_length))
        return replace(settings, max_length=max_length, kind_settings={**settings.kind_settings, **pins})

    @classmethod
    def check(cls, family: Family, config: ImplicitSettings) -> None:
        require_language_model(family, "an implicit reward")

    @classmethod
    def make_encoder(cls, family: Family, config: ImplicitSettings, max_length: int) -> TextEncoder:
        rollout = RolloutFormat(family.tokenizer, closes=True)
        return TextEncoder(rollout.safe_tokenizer, rollout, max_length)

    def preprocess(self, pair: Pair, options: Options) -> ImplicitItem:
        if pair.text is not None:
            raise ItemError("invalid_pair", "templated text does not say where its response begins")
        aggregate = ImplicitOptions.pick(options.for_kind).aggregate or self.config.aggregate
        if not (pair.steps or self.config.separator):
            if aggregate != "sum":
                raise ItemError("invalid_pair", f"aggregate={aggregate} needs steps, or a separator setting")
            encoded = self.encode(pair, options)
            return ImplicitItem(encoded, self._bounds(encoded, []), None, aggregate)
        steps = steps_of(pair, options, self.config.separator or STEP_SEPARATOR)
        encoded = self.encode(replace(pair, steps=steps.texts), options)
        encoded = replace(encoded, warnings=[*encoded.warnings, *steps.warnings])
        later_starts = step_starts(steps.texts, encoded.written)[1:]
        return ImplicitItem(encoded, self._bounds(encoded, later_starts), steps, aggregate)

    async def score(self, items: Sequence[ImplicitItem], call: Call) -> list[Reward | ItemError]:
        tuned, reference = await asyncio.gather(
            *(
                call.run(backbone, [response_input(item.encoded, item.bounds[0], head) for item in items])
                for backbone, head in zip(self.backbones, self._heads, strict=True)
            )
        )
        return [self._reward(*each) for each in zip(items, tuned, reference, strict=True)]

    def render(self, item: ImplicitItem) -> RenderedInput:
        return RenderedInput(item.encoded.text, item.encoded.token_ids, _details(item))

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        # As for the tuned model, what counts is the files and not where they are.
        kept = {key: value for key, value in identity["settings"].items() if not key.startswith("reference_")}
        return {**identity, "settings": kept, "reference": self._reference.identity()}

    def _bounds(self, encoded: Encoded, later_starts: list[int]) -> list[int]:
        if foreign := self._foreign_ids.intersection(encoded.packed_ids):
            token = self.family.tokenizer.convert_ids_to_tokens(min(foreign))
            raise ItemError("unknown_token", f"the input has {token!r}, which the reference model does not")
        ends = self.encoder.token_ends(encoded)
        bounds = [bisect_right(ends, start) for start in (encoded.written.response_start, *later_starts)]
        if not bounds[0]:
            raise ItemError("invalid_pair", "the response's first token needs a prompt to be predicted from")
        return [*bounds, len(ends)]

    def _reward(
        self,
        item: ImplicitItem,
        tuned: NDArray[np.float32] | ItemError,
        reference: NDArray[np.float32] | ItemError,
    ) -> Reward | ItemError:
        if isinstance(tuned, ItemError):
            return tuned
        if isinstance(reference, ItemError):
            return reference
        by_token = self.config.beta * (tuned[:, 0].astype(np.float64) - reference[:, 0])
        first = item.bounds[0]
        by_step = [float(by_token[start - first : end - first].sum()) for start, end in pairwise(item.bounds)]
        score, details = (sum if item.aggregate == "sum" else min)(by_step), _details(item)
        if item.steps:
            details |= {"step_scores": by_step, "step_offsets": [list(span) for span in item.steps.offsets]}
        return Reward(score, score, details)


def _reference_settings(settings: ModelSettings, config: ImplicitSettings) -> ModelSettings:
    path = config.reference_model
    path = os.fspath(path) if isinstance(path, os.PathLike) else path
    own = replace(settings, path=path, revision=config.reference_revision, digest=config.reference_digest)
    # It is given only ids.
    return replace(own, base_model=None, layout=None, chat_template=None, chat_template_kwargs=None)


def _details(item: ImplicitItem) -> dict[str, Any]:
    return {**input_details(item.encoded), "response_tokens": item.bounds[-1] - item.bounds[0]}
