"""The process kind: the probability that each step of a solution is sound, and one score made of them."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, cast

import numpy as np
from numpy.typing import NDArray

from rewardserve.models.checkpoints.families import all_families
from rewardserve.models.checkpoints.families.base import Family
from rewardserve.models.checkpoints.families.stepwise import StepHeadFamily, StepwiseFamily
from rewardserve.models.config.settings import ModelSettings
from rewardserve.models.core.errors import ItemError, LoadError
from rewardserve.models.core.options import Options, OptionSet
from rewardserve.models.core.pairs import STEP_SEPARATOR, Pair
from rewardserve.models.core.records import Must, Record, Text
from rewardserve.models.core.results import RenderedInput
from rewardserve.models.engine.architectures import longrope_threshold
from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.kinds.base.backbone_kind import BackboneKind, input_details, rendered
from rewardserve.models.kinds.base.kind import Reward, reduce_each, sigmoid
from rewardserve.models.kinds.base.pooler import Pooler
from rewardserve.models.kinds.base.shared_steps import Branch, SharedSteps
from rewardserve.models.runtime.call import Call
from rewardserve.models.runtime.resources import Resources
from rewardserve.models.text import Encoded, TextEncoder
from rewardserve.models.text.steps import Steps, steps_of

Floats = NDArray[np.float64]


def _log_sigmoid(log_odds: Floats) -> Floats:
    return cast(Floats, -np.logaddexp(0, -log_odds))


def _product(log_odds: Floats) -> float:
    """Sums the chance of a fault over which step has the first, as 1 minus the product would round to 0."""
    sound_before = np.append(0, _log_sigmoid(log_odds).cumsum())
    return float(sound_before[-1] - np.logaddexp.reduce(sound_before[:-1] + _log_sigmoid(-log_odds)))


def _mean(log_odds: Floats) -> float:
    return float(np.logaddexp.reduce(_log_sigmoid(log_odds)) - np.logaddexp.reduce(_log_sigmoid(-log_odds)))


_AGGREGATES: dict[str, Callable[[Floats], float]] = {
    "min": lambda log_odds: float(log_odds.min()),
    "product": _product,
    "mean": _mean,
    "last": lambda log_odds: float(log_odds[-1]),
}
"""Each aggregates probabilities, but takes and gives log-odds, which still rank where those saturate."""


Aggregate = Literal["min", "product", "mean", "last"]


@dataclass(frozen=True)
class ProcessSettings(Record):
    separator: Text = STEP_SEPARATOR
    """Where a response is split into steps. Each family sets its own, which is the one used in training."""
    aggregate: Aggregate = "min"
    """How the steps' probabilities are combined into one score."""
    threshold: Annotated[float, Must("a number between 0 and 1", lambda value: 0 < value < 1)] = 0.5
    """A step that scores below this is faulty."""


@dataclass(frozen=True)
class ProcessOptions(OptionSet):
    aggregate: Aggregate | None = None
    """Overrides the setting of the same name."""


@dataclass(frozen=True)
class ProcessItem:
    encoded: Encoded
    steps: Steps
    branch: Branch
    aggregate: str


class Process(BackboneKind[ProcessSettings, ProcessItem]):
    name = "process"
    Settings = ProcessSettings
    OwnOptions = ProcessOptions
    reads_fields = ("steps",)

    def __init__(self, settings: ModelSettings, resources: Resources) -> None:
        super().__init__(settings, resources)
        self._recipe = cast(StepwiseFamily, self.family)
        self._step_token_id = self._recipe.step_token_id
        self._head = self.load_head(self._recipe.load_step_head)
        longrope = longrope_threshold(self.family.config) is not None
        self._shared = SharedSteps(self.backbone, settings.engine, longrope=longrope)
        if isinstance(family := self.family, StepHeadFamily):
            self.pooler = Pooler(
                family, settings, self.backbone, self._head, only_log_odds=family.outputs == 2
            )

    @classmethod
    def check(cls, family: Family, config: ProcessSettings) -> None:
        if not isinstance(family, StepwiseFamily):
            names = ", ".join(
                name for name, each in all_families().items() if issubclass(each, StepwiseFamily)
            )
            raise LoadError(
                f"{family.checkpoint} is not known to judge steps; if it was trained to, set layout to its "
                f"recipe: {names}"
            )

    @classmethod
    def make_encoder(cls, family: Family, config: ProcessSettings, max_length: int) -> TextEncoder:
        steps_format = cast(StepwiseFamily, family).steps_format(config.separator)
        return TextEncoder(steps_format.safe_tokenizer, steps_format, max_length)

    def preprocess(self, pair: Pair, options: Options) -> ProcessItem:
        steps = steps_of(pair, options, self.config.separator, keep_blank=self._recipe.keeps_blank_steps)
        if len(steps.texts) > (limit := self.encoder.max_length):
            raise ItemError("too_long", f"{len(steps.texts)} steps cannot fit in the limit of {limit} tokens")
        encoded = self.encode(replace(pair, steps=steps.texts), options)
        encoded = replace(encoded, warnings=[*encoded.warnings, *steps.warnings])
        branch = Branch(EngineInput(encoded.packed_ids, self._positions(encoded), self._head))
        aggregate = ProcessOptions.pick(options.for_kind).aggregate or self.config.aggregate
        return ProcessItem(encoded, steps, branch, aggregate)

    async def score(self, items: Sequence[ProcessItem], call: Call) -> list[Reward | ItemError]:
        return reduce_each(
            self._reward, items, await self._shared.read([item.branch for item in items], call)
        )

    def render(self, item: ProcessItem) -> RenderedInput:
        return rendered(item.encoded, step_positions=item.branch.input.positions.tolist())

    def _positions(self, encoded: Encoded) -> list[int]:
        ends, positions = self.encoder.token_ends(encoded), []
        for step, mark in enumerate(encoded.written.step_ends):
            end = encoded.written.response_start + mark
            position = bisect_right(ends, end) - 1
            if ends[position] != end or self._step_token_id not in (None, encoded.packed_ids[position]):
                raise ItemError("unaligned", f"the token at which step {step} is judged merges with another")
            positions.append(position)
        return positions

    def _reward(self, item: ProcessItem, log_odds: list[float]) -> Reward:
        raw, scores = _AGGREGATES[item.aggregate](np.array(log_odds)), [*map(sigmoid, log_odds)]
        faulty = (step for step, score in enumerate(scores) if score < self.config.threshold)
        details = {
            **input_details(item.encoded),
            "step_scores": scores,
            "step_offsets": [list(span) for span in item.steps.offsets],
            "first_faulty_step": next(faulty, None),
            "raw": raw,
        }
        return Reward(sigmoid(raw), raw, details)
