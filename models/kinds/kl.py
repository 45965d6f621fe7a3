"""The kl kind: another model's reward, less a penalty for how far the policy has moved from its reference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from rewardserve.models.config.settings import ModelSettings
from rewardserve.models.core.errors import ItemError, LoadError
from rewardserve.models.core.options import Options
from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.records import NonNegative, Record
from rewardserve.models.kinds.base.composite import Composite, Part, joint_details
from rewardserve.models.kinds.base.kind import Reward, reduce_each
from rewardserve.models.kinds.base.scorer import Preprocessed
from rewardserve.models.kinds.base.turn_scorer import refuse_per_turn
from rewardserve.models.runtime.call import Call
from rewardserve.models.runtime.resources import Resources

_ROUNDING = 1e-3
"""How far above 0 a sum of log-probabilities may come."""


@dataclass(frozen=True)
class KLSettings(Record):
    reward: str
    """A model in the same file that can score."""
    beta: NonNegative
    """The weight of the penalty."""
    reference: str | None = None
    """A `logprob` model in the same file. It is run on the pairs that bring no `reference_logprob`."""


class KL(Composite[KLSettings, dict[str, Preprocessed]]):
    name = "kl"
    Settings = KLSettings

    def __init__(self, settings: ModelSettings, resources: Resources) -> None:
        super().__init__(settings, resources)
        if self.config.reference is None:
            return
        reference = self.members[self.config.reference]
        if reference.kind.identity()["kind"] != "logprob" or reference.transforms:
            self.close()
            raise LoadError(f"reference must be a logprob model with no transforms; {reference.name} is not")

    @classmethod
    def member_names(cls, settings: ModelSettings) -> Sequence[str]:
        config = cls.parse_config(settings)
        return [config.reward] if config.reference is None else [config.reward, config.reference]

    def make_parts(self) -> list[Part]:
        parts = [Part("reward", self.members[self.config.reward])]
        if self.config.reference is not None:
            # The policy's log-probability covers its reasoning, whatever the reward model is shown.
            parts.append(Part("reference", self.members[self.config.reference], "template"))
        return parts

    def validate_options(self, options: Options) -> None:
        if options.per_turn:
            raise refuse_per_turn(self, "a pair's logprob is of its whole response")
        super().validate_options(options)

    def preprocess(self, pair: Pair, options: Options) -> dict[str, Preprocessed]:
        if pair.logprob is None:
            raise ItemError("missing_logprob", f"{self} needs the policy's `logprob` of each response")
        if pair.reference_logprob is None and self.config.reference is None:
            raise ItemError("missing_logprob", f"{self} has no reference, so it needs `reference_logprob`")
        for name in ("logprob", "reference_logprob"):
            if (value := getattr(pair, name) or 0) > _ROUNDING:
                raise ItemError("invalid_pair", f"{name} is {value}, but no log-probability is above 0")
        needed = self.parts if pair.reference_logprob is None else self.parts[:1]
        return {part.name: part.preprocess(pair, options) for part in needed}

    def compact(self, item: dict[str, Preprocessed]) -> int:
        return self.compact_parts(item)

    async def score(self, items: Sequence[dict[str, Preprocessed]], call: Call) -> list[Reward | ItemError]:
        return reduce_each(self._shaped, items, await self.score_parts(items, call))

    def _shaped(self, item: dict[str, Preprocessed], found: Mapping[str, Reward]) -> Reward | ItemError:
        pair = item["reward"].pair
        if (baseline := pair.reference_logprob) is None:
            if found["reference"].details["truncated_tokens"]:
                reason = "the input is over its limit, and a KL from a part of the input would be wrong"
                return ItemError("too_long", f"reference: {reason}")
            baseline = found["reference"].score
        reward, kl = found["reward"].score, cast(float, pair.logprob) - baseline
        score = reward - self.config.beta * kl
        shown = {"reward": reward, "kl": kl, "reference_logprob": baseline}
        return Reward(score, score, {**joint_details(found), **shown})
