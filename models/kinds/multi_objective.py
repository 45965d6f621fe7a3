"""The multi-objective kind: several named objectives from one head, and their weighted sum as the reward."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from rewardserve.models.checkpoints.families.base import Family, HeadFamily
from rewardserve.models.checkpoints.families.gated import GatedFamily
from rewardserve.models.config.settings import ModelSettings
from rewardserve.models.core.errors import ItemError, LoadError, RequestError
from rewardserve.models.core.options import Options, OptionSet
from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.records import Record
from rewardserve.models.core.validation import unknown_keys
from rewardserve.models.engine.inputs import EngineInput, Head
from rewardserve.models.kinds.base.backbone_kind import BatchingKind, engine_input, input_details
from rewardserve.models.kinds.base.kind import Reward
from rewardserve.models.kinds.base.pooler import Pooler
from rewardserve.models.kinds.base.score_head import ScoreHeadKind
from rewardserve.models.runtime.call import Call
from rewardserve.models.runtime.resources import Resources
from rewardserve.models.text import Encoded
from rewardserve.models.text.batching import Batchable

Weights = Mapping[str, float]


@dataclass(frozen=True)
class MultiObjectiveSettings(Record):
    objectives: Sequence[str] | None = None
    """A name for each of the head's outputs. By default they are the checkpoint's labels."""
    weights: Weights | None = None
    """The weight of each objective that counts, by name. By default the model's gating network decides."""


@dataclass(frozen=True)
class MultiObjectiveOptions(OptionSet):
    weights: Weights | None = None
    """The weight of each objective that counts, by name."""


@dataclass(frozen=True)
class ObjectivesItem:
    encoded: Encoded
    input: EngineInput
    weights: Weights | None


class MultiObjective(
    BatchingKind[MultiObjectiveSettings, ObjectivesItem],
    ScoreHeadKind[MultiObjectiveSettings, ObjectivesItem],
):
    name = "multi-objective"
    Settings = MultiObjectiveSettings
    OwnOptions = MultiObjectiveOptions

    def __init__(self, settings: ModelSettings, resources: Resources) -> None:
        super().__init__(settings, resources)
        family = cast(HeadFamily, self.family)
        self.reads_fields += ("token_ids",)
        self._names = objective_names(family, self.config)
        self._read_position = family.read_position
        self._gated = family if isinstance(family, GatedFamily) else None
        self._quantiles = self._gated.quantiles if self._gated else 1
        head = self.load_score_head(partial(_with_gate, self._gated) if self._gated else family.load_head)
        if not self._gated:
            self.pooler = Pooler(family, settings, self.backbone, head)

    @classmethod
    def check(cls, family: Family, config: MultiObjectiveSettings) -> None:
        if not isinstance(family, HeadFamily):
            raise LoadError(f"{family.checkpoint} has no trained reward head, which a {cls.name} model needs")
        names = objective_names(family, config)
        if config.weights is not None and (fault := weights_fault(config.weights, names)):
            raise LoadError(f"weights: {fault}")

    def validate_options(self, options: Options) -> None:
        super().validate_options(options)
        weights = MultiObjectiveOptions.pick(options.for_kind).weights
        if weights is not None and (fault := weights_fault(weights, self._names)):
            raise RequestError("invalid_option", f"weights: {fault}")

    def weights_for(self, options: Options) -> Weights | None:
        return options.for_kind.get("weights") or self.config.weights

    def preprocess_in_batch(self, pair: Pair, options: Options) -> Batchable[ObjectivesItem]:
        encoded = yield from self.encode_in_batch(pair, options)
        weights = self.weights_for(options)
        positions = [self._read_position(encoded.packed_ids)]
        if weights is None and self._gated:
            positions.insert(0, self._gated.gate_position(encoded.token_ids))
        elif weights is None and len(self._names) == 1:
            weights = {self._names[0]: 1.0}
        return ObjectivesItem(encoded, engine_input(encoded, positions, self._head), weights)

    async def score(self, items: Sequence[ObjectivesItem], call: Call) -> list[Reward | ItemError]:
        if not self._gated and any(item.weights is None for item in items):
            raise RequestError(
                "invalid_option",
                f"{self} has no weights of its own to combine {', '.join(self._names)}; "
                f"give the option {' or '.join(self.takes_options)}",
            )
        outputs = await self.run([item.input for item in items], call)
        return self.reduce_outputs(self._reward, items, outputs)

    def stand_in_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if self._gated or len(self._names) == 1 or self.weights_for(self.settings.defaults.choose(**given)):
            return {}
        return {"weights": {self._names[0]: 1.0}}

    async def probe(self, call: Call) -> None:
        if not self._gated:
            call.options = call.options.choose(weights={self._names[0]: 1.0})
        await super().probe(call)

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "objectives": list(self._names)}

    def _reward(self, item: ObjectivesItem, output: NDArray[np.float32]) -> Reward:
        count = len(self._names)
        values = output[-1, : count * self._quantiles].astype(np.float64).reshape(count, -1)
        gate = output[0, -count:]
        weights = gate if item.weights is None else np.array([item.weights.get(n, 0.0) for n in self._names])
        quantiles = weights @ values
        details = {
            **input_details(item.encoded),
            "objectives": dict(zip(self._names, values.mean(1).tolist(), strict=True)),
            "weights": dict(zip(self._names, weights.tolist(), strict=True)),
        }
        if self._quantiles > 1:
            details["quantiles"] = quantiles.tolist()
        score = float(quantiles.mean())
        return Reward(score, score, details)


def objective_names(family: HeadFamily, config: MultiObjectiveSettings) -> list[str]:
    count, names = len(family.labels), family.labels if config.objectives is None else config.objectives
    if not len(set(names)) == len(names) == count:
        raise LoadError(
            f"objectives must be {count} different names, one for each output of {family.checkpoint}, "
            f"not {names!r}"
        )
    return list(names)


def weights_fault(weights: Weights, names: Collection[str]) -> str | None:
    if not weights:
        return f"give a finite number for one or more of {', '.join(names)}, not {weights!r:.100}"
    return unknown_keys(weights, names, "objective")


def _with_gate(family: GatedFamily, device: torch.device) -> Head:
    """Gives the objectives' outputs and then their weights, so that one input serves for both."""
    heads = family.stack.load(device), family.load_gate(device)
    return lambda states, next_ids: torch.cat([head(states, next_ids) for head in heads], 1)
