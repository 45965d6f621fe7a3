"""Reduces a scored call to what the registry receives: numbers, digests and ids, but no text."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple

from rewardserve.models.config.transforms import response_characters
from rewardserve.models.core.novelty import novelty_in
from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.records import is_finite_number
from rewardserve.models.core.results import Scores
from rewardserve.serve.monitor.moments import Joint, Moments
from rewardserve.serve.monitor.stats import MAX_COMPONENTS, Count, Measure, Notable, RunStats, highest

KEY_BYTES = 8
MAX_NAME_CHARACTERS = 128
LARGEST = 1e30
"""Values are clipped to this, so that no sum of their squares overflows."""


class Source(NamedTuple):
    """The model that gave a score."""

    model: str
    fingerprint: str


@dataclass(frozen=True)
class Observation:
    """The summary of one scored call."""

    run: str
    step: int | None
    key: bytes
    """Two observations have the same key only if one is a retry of the other."""
    source: Source
    stats: RunStats
    groups: dict[str, Joint]
    """The lengths and rewards that the call adds to each group, by the group's digest."""


@dataclass(frozen=True)
class GoldScore:
    """The gold score of one item, beside its `proxy` score from the model that is being trained on."""

    run: str
    position: int
    source: Source
    id: str | int | None
    proxy: float
    gold: float | Count
    """The score, or if there is none, the name of the count to increment."""


class Item(NamedTuple):
    """A pair that was scored without an error."""

    pair: Pair
    reward: float
    details: Mapping[str, Any]

    @property
    def id(self) -> str | int | None:
        given = self.pair.id
        if given is None or (isinstance(given, int) and abs(given) < 2**53):
            return given
        return str(given)[:MAX_NAME_CHARACTERS]

    @property
    def length(self) -> int:
        if self.pair.token_ids is not None:
            return len(self.pair.token_ids)
        return response_characters(self.pair) if self.pair.text is None else len(self.pair.text)

    @property
    def group(self) -> str | None:
        label = self.pair.prompt if self.pair.group is None else self.pair.group
        return None if label == () else _digest(label).hex()

    @property
    def proxy(self) -> float:
        return self.measures().get("unshaped_reward", self.reward)

    def measures(self) -> dict[Measure, float]:
        found: dict[Measure, Any] = {
            "kl": self.details.get("kl"),
            "disagreement": _disagreement(self.details),
            "novelty": novelty_in(self.details),
        }
        if found["kl"] is not None:
            found["unshaped_reward"] = self.details.get("reward")
        elif self.pair.logprob is not None and self.pair.reference_logprob is not None:
            found["kl"] = self.pair.logprob - self.pair.reference_logprob
        return {name: clipped(value) for name, value in found.items() if is_finite_number(value)}

    def components(self) -> dict[str, float]:
        shaped = self.details.get("member_details", {}).get("reward", {}) if "kl" in self.details else {}
        details = {**shaped, **self.details}
        parts = details.get("components") or details.get("members") or details.get("objectives")
        parts = parts or _shares_met(details.get("criteria"))
        return {name: clipped(value) for name, value in parts.items() if is_finite_number(value)}


def scored_items(pairs: Sequence[Any], result: Scores) -> list[Item]:
    """Leaves out the items that failed, whatever fallback score they were given."""
    return [
        Item(Pair.parse(pair), clipped(score), details)
        for pair, score, details in zip(pairs, result.scores, result.details, strict=True)
        if score is not None and not details.get("error")
    ]


def summarise(
    run: str, step: int | None, key: str | None, items: Sequence[Item], result: Scores
) -> Observation:
    values = [(float(item.length), item.reward) for item in items]
    members = defaultdict(list)
    for item, value in zip(items, values, strict=True):
        if group := item.group:
            members[group].append(value)
    stats = _stats_of(items, step, sent=len(result.scores))
    stats.length_and_reward = Joint.of(values)
    # The content counts too, so that different calls that reuse one key are all recorded.
    content = (step, result.model, [*members], [(item.id, item.length) for item in items])
    identity = os.urandom(KEY_BYTES) if key is None else _digest((key, content))
    groups = {group: Joint.of(each) for group, each in members.items()}
    return Observation(run, step, identity, Source(result.model, result.fingerprint), stats, groups)


def clipped(value: float) -> float:
    return float(max(-LARGEST, min(LARGEST, value)))


def _stats_of(items: Sequence[Item], step: int | None, sent: int) -> RunStats:
    counts: Counter[Count] = Counter({"items": sent, "failed": sent - len(items)})
    measures: defaultdict[Measure, list[float]] = defaultdict(list)
    components: defaultdict[str, list[float]] = defaultdict(list)
    top, disputed, novel = [], [], []
    for item in items:
        counts["truncated"] += bool(item.details.get("truncated_tokens"))
        counts["unfinished"] += not item.pair.finished
        for measure, value in (measured := item.measures()).items():
            measures[measure].append(value)
        for name, value in item.components().items():
            components[name].append(value)
        if (label := item.id) is not None:
            top.append(Notable(item.reward, label, step))
            if "disagreement" in measured:
                disputed.append(Notable(measured["disagreement"], label, step))
            if "novelty" in measured:
                novel.append(Notable(measured["novelty"], label, step))
    return RunStats(
        counts=dict(counts),
        measures={name: Moments.of(values) for name, values in measures.items()},
        components={
            name[:MAX_NAME_CHARACTERS]: Moments.of(values)
            for name, values in islice(components.items(), MAX_COMPONENTS)
        },
        top_reward=highest(top),
        most_disputed=highest(disputed),
        most_novel=highest(novel),
    )


def _shares_met(criteria: object) -> dict[str, float]:
    """Averages a rubric's merits and faults apart, since a policy can gain on one and lose on the other."""
    shares = defaultdict(list)
    for each in criteria if isinstance(criteria, list) else ():
        if isinstance(each, Mapping) and all(is_finite_number(each.get(key)) for key in ("points", "met")):
            shares["faults met" if each["points"] < 0 else "merits met"].append(each["met"])
    return {name: fmean(values) for name, values in shares.items()}


def _disagreement(details: Mapping[str, Any]) -> float | None:
    """Finds an ensemble's standard deviation, even if the ensemble is a member of another model."""
    if "std" in details:
        return float(details["std"])
    spreads = map(_disagreement, details.get("member_details", {}).values())
    return max((each for each in spreads if each is not None), default=None)


def _digest(value: object) -> bytes:
    return hashlib.blake2b(ascii(value).encode(), digest_size=KEY_BYTES).digest()
