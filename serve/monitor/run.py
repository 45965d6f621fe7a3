"""One training run: where each call belongs in it, and what is kept."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rewardserve.serve.monitor.moments import Joint
from rewardserve.serve.monitor.observations import KEY_BYTES, GoldScore, Observation, Source
from rewardserve.serve.monitor.series import Series
from rewardserve.serve.monitor.stats import Notable, RunStats

Role = Literal["reward", "gold"]

MAX_KEYS = 32_768
MAX_OPEN_GROUPS = 4096
MAX_HISTORY = 8
"""The most models, and the most resumptions, that a run remembers."""
ITEMS_PER_POINT = 256
GROUP_ITEMS = 4096
"""A run without steps closes a group this many items after the group's first."""
LATE_STEPS = 4
"""A call that is no further behind than this is merely late."""
REPLAYED_STEPS = 5
"""When so many earlier steps have come again in order, the run has been resumed from a checkpoint."""
MAX_STRIDE = 16
MIN_GOLD_SCORES = 20


class OpenGroup(NamedTuple):
    """A group of responses to one prompt, to which later calls may still add."""

    position: int
    members: Joint


class Resumption(NamedTuple):
    """A return from the step `reached` to the earlier step `resumed_at`."""

    reached: int
    resumed_at: int


@dataclass
class ModelUse:
    """The first and last positions at which a model scored the run."""

    role: Role
    source: Source
    first: int
    last: int


@dataclass
class Run:
    """The state of one run. A position is a step or, if the run has no steps, a count of items."""

    name: str
    started: float
    updated: float
    unit: Literal["step", "item"] = "item"
    position: int = 0
    """The position of the latest call."""
    furthest: int = 0
    total: RunStats = field(default_factory=RunStats)
    series: Series = field(default_factory=lambda: Series(ITEMS_PER_POINT))
    replayed: dict[int, RunStats] = field(default_factory=dict)
    """Earlier steps that have come again, held apart until it is clear whether the run has gone back."""
    resumptions: list[Resumption] = field(default_factory=list)
    open_groups: dict[str, OpenGroup] = field(default_factory=dict)
    models: list[ModelUse] = field(default_factory=list)
    """The models, with the most recently used last."""
    changes: dict[Role, int] = field(default_factory=dict)
    """Where each role's model last changed."""
    keys: bytes = b""
    """The concatenated keys of the latest calls, by which retries are recognised."""

    def record(self, call: Observation) -> int | None:
        """Adds a call and returns its position, or None if it has been counted before."""
        if call.key in self.keys:
            return None
        self.keys = self.keys[-(MAX_KEYS - 1) * KEY_BYTES :] + call.key
        self._move_to(call.step)
        self._note_model("reward", call.source, self.position)
        self._add(self.position, call.stats)
        self._join_groups(call.groups)
        return self.position

    def record_gold(self, score: GoldScore) -> None:
        if not self.series.covering(score.position):  # The run has gone back since.
            return
        if isinstance(score.gold, str):
            self._add(score.position, RunStats(counts={score.gold: 1}))
            return
        self._note_model("gold", score.source, score.position)
        sample = Joint.of([(score.proxy, score.gold)])
        self._add(
            score.position, RunStats(proxy_and_gold=sample, most_disputed=self._dispute(score, score.gold))
        )

    def snapshot(self) -> tuple[Series, RunStats]:
        """Copies the series and the total, with the open groups and replayed steps counted in."""
        series, total = self.series.copy(), self.total.copy()
        for step, stats in self.replayed.items():
            series.add(step, stats)
        for position, members in self.open_groups.values():
            total.add_group(members)
            if point := series.covering(position):
                point.tally.add_group(members)
        return series, total

    def _add(self, position: int, stats: RunStats) -> None:
        self.total.add(stats)
        if position in self.replayed:
            self.replayed[position].add(stats)
        else:
            self.series.add(position, stats)

    def _move_to(self, step: int | None) -> None:
        if step is not None:
            if self.unit == "item":
                self._begin_steps(step)
            self._follow_replay(step)
            self.position = step
        elif self.unit == "item":
            self.position = self.total.count("items")
        self.furthest = max(self.furthest, self.position)

    def _begin_steps(self, step: int) -> None:
        """Switches from counting items to steps. Earlier calls are counted in the first step."""
        for key in [*self.open_groups]:
            self._close_group(key)
        self.unit, self.furthest, self.series = "step", step, Series()
        self.series.add(step, self.total)
        self.changes = dict.fromkeys(self.changes, step)
        for use in self.models:
            use.first = use.last = step

    def _follow_replay(self, step: int) -> None:
        again = step < self.furthest - LATE_STEPS and self.series.covering(step)
        if not (again and -LATE_STEPS <= step - self.position <= MAX_STRIDE):
            self._merge_replayed()
        if again:
            self.replayed.setdefault(step, RunStats())
        if len(self.replayed) == REPLAYED_STEPS:
            self._go_back(min(self.replayed), max(self.replayed))

    def _go_back(self, resumed_at: int, now: int) -> None:
        """Drops the steps after the checkpoint, whose policy has been abandoned."""
        for key in [key for key, group in self.open_groups.items() if group.position > now]:
            self._close_group(key)
        self.resumptions = [*self.resumptions, Resumption(self.furthest, resumed_at)][-MAX_HISTORY:]
        self.changes = {role: at if at <= now else resumed_at for role, at in self.changes.items()}
        self.furthest = now
        self.series.cut_from(resumed_at)
        self._merge_replayed()

    def _merge_replayed(self) -> None:
        for step, stats in self.replayed.items():
            self.series.add(step, stats)
        self.replayed = {}

    def _join_groups(self, groups: dict[str, Joint]) -> None:
        step, reach = (self.position, LATE_STEPS) if self.unit == "step" else ("", GROUP_ITEMS)
        self._close_groups_before(self.position - reach)
        for digest, members in groups.items():
            key = f"{step}:{digest}"
            position, earlier = self.open_groups.get(key, (self.position, Joint()))
            self.open_groups[key] = OpenGroup(position, earlier.merged(members))
        while len(self.open_groups) > MAX_OPEN_GROUPS:
            self._close_group(next(iter(self.open_groups)))

    def _close_groups_before(self, position: int) -> None:
        while (oldest := next(iter(self.open_groups), None)) and self.open_groups[oldest].position < position:
            self._close_group(oldest)

    def _close_group(self, key: str) -> None:
        position, members = self.open_groups.pop(key)
        self.total.add_group(members)
        if position in self.replayed:
            self.replayed[position].add_group(members)
        elif point := self.series.covering(position):
            point.tally.add_group(members)

    def _note_model(self, role: Role, source: Source, position: int) -> None:
        uses = [use for use in self.models if use.role == role]
        known = next((each for each in uses if each.source == source), None)
        use = known or ModelUse(role, source, position, position)
        use.first, use.last = min(use.first, position), max(use.last, position)
        if uses and uses[-1].source.fingerprint != source.fingerprint:
            if known and role in self.changes and 0 <= self.changes[role] - position <= LATE_STEPS:
                return  # A call that began before a reload can end after it.
            self.changes[role] = position
        self.models = [*(each for each in self.models if each is not use), use][-MAX_HISTORY:]

    def _dispute(self, score: GoldScore, gold: float) -> list[Notable]:
        """Rates an item by how many standard deviations its proxy is above gold, if there is no ensemble."""
        proxies, golds, _ = self.total.proxy_and_gold.merged(Joint.of([(score.proxy, gold)]))
        has_scales = golds.n >= MIN_GOLD_SCORES and proxies.std > 0 and golds.std > 0
        if score.id is None or not has_scales or "disagreement" in self.total.measures:
            return []
        gap = (score.proxy - proxies.mean) / proxies.std - (gold - golds.mean) / golds.std
        return [Notable(gap, score.id, score.position if self.unit == "step" else None)]
