"""The statistics that the monitor keeps in place of the items themselves."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeVar

from rewardserve.serve.monitor.moments import Joint, Moments

Count = Literal[
    "items", "failed", "truncated", "unfinished", "groups", "flat_groups", "gold_failed", "gold_skipped"
]
Measure = Literal["unshaped_reward", "disagreement", "kl", "novelty"]
Name = TypeVar("Name", bound=str)

MAX_COMPONENTS = 32
MAX_NOTABLE = 5
FLAT = 1e-5
"""Equal responses that are scored in different batches differ by rounding."""


class Notable(NamedTuple):
    """An item that ranks high by some value."""

    value: float
    id: str | int
    step: int | None


@dataclass
class RunStats:
    """Mergeable statistics of fixed size, for one call, a range of steps or a whole run."""

    counts: dict[Count, int] = field(default_factory=dict)
    length_and_reward: Joint = field(default_factory=Joint)
    within_groups: Joint = field(default_factory=Joint)
    """Length and reward again, each measured from its group's mean."""
    proxy_and_gold: Joint = field(default_factory=Joint)
    measures: dict[Measure, Moments] = field(default_factory=dict)
    components: dict[str, Moments] = field(default_factory=dict)
    top_reward: list[Notable] = field(default_factory=list)
    most_disputed: list[Notable] = field(default_factory=list)
    most_novel: list[Notable] = field(default_factory=list)

    @classmethod
    def sum(cls, parts: Iterable["RunStats"]) -> "RunStats":
        total = cls()
        for stats in parts:
            total.add(stats)
        return total

    def add(self, other: "RunStats") -> None:
        for name, count in other.counts.items():
            self.counts[name] = self.count(name) + count
        self.length_and_reward = self.length_and_reward.merged(other.length_and_reward)
        self.within_groups = self.within_groups.merged(other.within_groups)
        self.proxy_and_gold = self.proxy_and_gold.merged(other.proxy_and_gold)
        _merge_named(self.measures, other.measures)
        _merge_named(self.components, other.components)
        self.top_reward = highest([*other.top_reward, *self.top_reward])
        self.most_disputed = highest([*other.most_disputed, *self.most_disputed])
        self.most_novel = highest([*other.most_novel, *self.most_novel])

    def add_group(self, group: Joint) -> None:
        """Counts a group, given its members' lengths and rewards. A single item is not a group."""
        if group.n > 1:
            flat = group.y.std <= FLAT * max(1.0, abs(group.y.mean))
            self.counts["groups"] = self.count("groups") + 1
            self.counts["flat_groups"] = self.count("flat_groups") + flat
            self.within_groups = self.within_groups.merged(group.centred())

    def copy(self) -> "RunStats":
        return replace(
            self, counts={**self.counts}, measures={**self.measures}, components={**self.components}
        )

    def count(self, name: Count) -> int:
        return self.counts.get(name, 0)

    def measure(self, name: Measure) -> Moments:
        return self.measures.get(name, Moments())

    @property
    def length(self) -> Moments:
        return self.length_and_reward.x

    @property
    def reward(self) -> Moments:
        return self.length_and_reward.y

    @property
    def proxy(self) -> Moments:
        """The reward before any KL penalty."""
        return self.measures.get("unshaped_reward", self.reward)

    @property
    def gold(self) -> Moments:
        return self.proxy_and_gold.y


def highest(items: Iterable[Notable]) -> list[Notable]:
    return sorted(items, key=lambda item: -item.value)[:MAX_NOTABLE]


def _merge_named(into: dict[Name, Moments], more: dict[Name, Moments]) -> None:
    for name, moments in more.items():
        if name in into:
            into[name] = into[name].merged(moments)
        elif len(into) < MAX_COMPONENTS:
            into[name] = moments
