"""The base class of kinds that are made of other models."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.config.settings import ModelSettings
from rewardserve.models.core.errors import ItemError, LoadError, ModelFault
from rewardserve.models.core.options import COMMON_OPTIONS, Options, Reasoning
from rewardserve.models.core.pairs import Pair
from rewardserve.models.kinds.base.kind import Config, Item, Kind, Reward
from rewardserve.models.kinds.base.scorer import Preprocessed, Scorer
from rewardserve.models.runtime.call import Call
from rewardserve.models.runtime.resources import Resources


@dataclass(frozen=True)
class Part:
    """One use of a member. Items and rewards are kept by the part's name."""

    name: str
    scorer: Scorer
    reasoning: Reasoning | None = None

    def options(self, outer: Options) -> Options:
        """Layers the member's defaults, the options chosen for the whole, and this part's `reasoning`."""
        given, taken = outer.given(), (*COMMON_OPTIONS, *self.scorer.kind.takes_options)
        chosen = {name: given.get(name) for name in outer.chosen.intersection(taken)}
        if self.reasoning is not None:
            chosen["reasoning"] = self.reasoning
        return self.scorer.defaults.choose(**chosen)

    def preprocess(self, pair: Pair, outer: Options) -> Preprocessed:
        try:
            return self.scorer.preprocess(pair, self.options(outer))
        except ItemError as error:
            raise self.named_in(error) from None

    def named_in(self, error: ItemError) -> ItemError:
        sort = ModelFault if isinstance(error, ModelFault) else ItemError
        return sort(error.code, f"{self.name}: {error}")


class Composite(Kind[Config, Item]):
    """A kind whose reward is computed from the scores of other models, its members."""

    def __init__(self, settings: ModelSettings, resources: Resources) -> None:
        super().__init__(settings, resources)
        names = list(dict.fromkeys(self.member_names(settings)))
        for name in names:
            if name not in resources.built:
                raise LoadError(f"{self} needs the model {name}; load both from one settings file")
            if "score" not in (kind := resources.built[name].kind).can:
                raise LoadError(f"{self} needs a score from each member, but {kind.refusal('score')}")
        self.members: dict[str, Scorer] = {name: resources.built[name].retain() for name in names}
        self.parts = self.make_parts()
        kinds = [member.kind for member in self.members.values()]
        self.takes_options = tuple(sorted({name for kind in (self, *kinds) for name in kind.takes_options}))
        self.reads_fields = tuple(sorted({name for kind in (self, *kinds) for name in kind.reads_fields}))

    @classmethod
    def prepare(cls, settings: ModelSettings) -> ModelSettings:
        checkpoint_keys = ("path", "layout", "revision", "max_length", "max_characters", "placement")
        given = {**{key: getattr(settings, key) for key in checkpoint_keys}, **asdict(settings.engine)}
        for key, value in given.items():
            if value != getattr(EngineSettings, key, None):
                raise LoadError(f"{key} does not go with kind {cls.name}; set it on the models that it uses")
        return super().prepare(settings)

    def make_parts(self) -> list[Part]:
        return [Part(name, member) for name, member in self.members.items()]

    def validate_options(self, options: Options) -> None:
        super().validate_options(options)
        for part in self.parts:
            part.scorer.kind.validate_options(part.options(options))

    def validate_pair(self, pair: Pair) -> None:
        super().validate_pair(pair)
        if pair.token_ids is not None and len(self.vocabularies) > 1:
            names = " and ".join(self.vocabularies.values())
            raise ItemError("invalid_pair", f"{self} cannot take token_ids, as {names} differ in vocabulary")

    @cached_property
    def vocabularies(self) -> dict[str, str]:
        """The name of one member for each vocabulary in which token ids would be read, by its digest."""
        found: dict[str, str] = {}
        for name, member in self.members.items():
            if isinstance(member.kind, Composite):
                found |= member.kind.vocabularies
            elif "token_ids" in member.kind.reads_fields:
                found[member.kind.describe()["vocabulary"]] = name
        return found

    def compact_parts(self, items: Mapping[str, Preprocessed]) -> int:
        return sum(part.scorer.compact(items[part.name]) for part in self.parts if part.name in items)

    async def score_parts(
        self, items: Sequence[Mapping[str, Preprocessed]], call: Call
    ) -> list[dict[str, Reward] | ItemError]:
        """Runs all parts at once, each on the items that it applies to. One failure fails its item."""
        work = [
            (part, call.part(part.options(call.options)), indices)
            for part in self.parts
            if (indices := [index for index, item in enumerate(items) if part.name in item])
        ]
        tasks = [
            asyncio.create_task(part.scorer.score([items[index][part.name] for index in indices], part_call))
            for part, part_call, indices in work
        ]
        try:
            answers = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        call.add_costs([(part_call.usage, part_call.timing) for _, part_call, _ in work])

        rewards: list[dict[str, Reward]] = [{} for _ in items]
        errors: dict[int, ItemError] = {}
        for (part, _, indices), answer in zip(work, answers, strict=True):
            for index, reward in zip(indices, answer, strict=True):
                if isinstance(reward, ItemError):
                    errors.setdefault(index, part.named_in(reward))
                else:
                    rewards[index][part.name] = reward
        return [errors.get(index, found) for index, found in enumerate(rewards)]

    async def probe(self, call: Call) -> None:
        for part in self.parts:
            await part.scorer.kind.probe(call.part(part.options(call.options)))

    def identity(self) -> dict[str, Any]:
        return {
            **super().identity(),
            "members": {name: member.fingerprint for name, member in self.members.items()},
            "defaults_passed_on": sorted(self.settings.defaults.chosen),
        }

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "defaults_passed_on": sorted(self.settings.defaults.chosen)}

    def close(self) -> None:
        super().close()
        while self.members:
            self.members.popitem()[1].release()


def joint_details(rewards: Mapping[str, Reward]) -> dict[str, Any]:
    """Adds up the parts' token counts, and lists their warnings and other details under their names."""
    totals: dict[str, Any] = {
        count: sum(reward.details.get(count, 0) for reward in rewards.values())
        for count in ("tokens", "truncated_tokens")
    }
    warnings = [
        f"{name}: {warning}"
        for name, reward in rewards.items()
        for warning in reward.details.get("warnings", ())
    ]
    joint = {**totals, "warnings": warnings}
    added = {
        name: particular
        for name, reward in rewards.items()
        if (particular := {key: value for key, value in reward.details.items() if key not in joint})
    }
    return {**joint, "member_details": added} if added else joint
