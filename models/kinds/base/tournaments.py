"""Ranks many responses with a model that can only compare two."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from rewardserve.models.core.errors import ItemError, ModelFault, ScoringError
from rewardserve.models.core.records import Count, Record, at_least
from rewardserve.models.kinds.base.kind import Preference, Reward

Match = tuple[int, int]
Floats = NDArray[np.float64]

RIDGE = 1e-3
"""Keeps strengths finite when a candidate wins every match with certainty."""


@dataclass(frozen=True)
class RankingLimit(Record):
    """The limit of a kind that compares candidates with each other."""

    max_candidates: Annotated[int, at_least(2)] = 256
    """The most responses in one ranking, or in one group that is graded together."""


@dataclass(frozen=True)
class TournamentSettings(RankingLimit):
    """The settings of a kind that ranks by tournament."""

    knockout_above: Count = 16
    """The most candidates for a round robin, whose cost grows with their square. More play a knockout."""


@dataclass(frozen=True)
class Showing:
    """One run of the model on two responses in one order."""

    prob_first: float
    details: dict[str, Any]


@dataclass(frozen=True)
class _Bout:
    forward: Showing
    backward: Showing

    @property
    def prob(self) -> float:
        return 0.5 + (self.forward.prob_first - self.backward.prob_first) / 2

    @property
    def order_gap(self) -> float:
        return abs(self.forward.prob_first + self.backward.prob_first - 1)


@dataclass(frozen=True)
class Tournament:
    """Ranks candidates by showing them to a model two at a time, in both orders."""

    show: Callable[[Sequence[Match]], Awaitable[Sequence[Showing | ItemError]]]
    sizes: Sequence[int]
    """The candidates' lengths. A failed match that neither side accounts for is blamed on the longer."""

    async def compare(self) -> Preference:
        (bout,) = (await self._play([(0, 1)])).values()
        if isinstance(bout, ItemError):
            raise ScoringError({0: bout, 1: bout})
        # Each side gets what the kind says of the order in which that side came first.
        sides = (bout.forward.details, bout.backward.details)
        return Preference(bout.prob, [{**each, **_summary([bout])} for each in sides])

    async def rank(self, knockout_above: int) -> list[Reward | ItemError]:
        everyone = list(range(len(self.sizes)))
        rewards = await (self._knockout if len(everyone) > knockout_above else self._round_robin)(everyone)
        return [rewards[candidate] for candidate in everyone]

    async def _round_robin(self, everyone: list[int]) -> dict[int, Reward | ItemError]:
        results = await self._play(list(combinations(everyone, 2)))
        rewards: dict[int, Reward | ItemError] = {**await self._blame(results)}
        sound = [candidate for candidate in everyone if candidate not in rewards]
        wins = np.full((len(sound), len(sound)), 0.5)
        played: list[list[_Bout]] = [[] for _ in sound]
        for a, b in combinations(range(len(sound)), 2):
            bout = results[sound[a], sound[b]]
            assert isinstance(bout, _Bout)
            wins[a, b], wins[b, a] = bout.prob, 1 - bout.prob
            played[a].append(bout)
            played[b].append(bout)
        for candidate, bouts, strength, cycle in zip(
            sound, played, strengths(wins), cycles(wins), strict=True
        ):
            details = {**_summary(bouts), "tournament": "round_robin", "cycle": cycle}
            if cycle is not None:
                details["warnings"].append("the model's preferences go round in a circle that includes this")
            rewards[candidate] = Reward(strength, strength, details)
        return rewards

    async def _knockout(self, left: list[int]) -> dict[int, Reward | ItemError]:
        """Scores each candidate by the rounds that it survived, plus its chance in the match that it lost."""
        rewards: dict[int, Reward | ItemError] = {}
        played: dict[int, list[_Bout]] = {candidate: [] for candidate in left}

        def leave(candidate: int, score: float) -> None:
            rewards[candidate] = Reward(
                score, score, {**_summary(played[candidate]), "tournament": "knockout"}
            )

        rounds = 0
        while len(left) > 1:
            results = await self._play(list(zip(left[::2], left[1::2], strict=False)))
            rewards.update(await self._blame(results))
            for (a, b), bout in results.items():
                if isinstance(bout, _Bout):
                    played[a].append(bout)
                    played[b].append(bout)
                    loser = max(a, b) if bout.prob == 0.5 else b if bout.prob > 0.5 else a
                    leave(loser, rounds + min(bout.prob, 1 - bout.prob))
            # The odd one out goes first, so that it does not sit out again.
            paired = len(results) * 2
            left = [candidate for candidate in (*left[paired:], *left[:paired]) if candidate not in rewards]
            rounds += 1
        for winner in left:
            leave(winner, float(rounds))
        return rewards

    async def _play(self, matches: list[Match]) -> dict[Match, _Bout | ItemError]:
        showings = await self.show([order for a, b in matches for order in ((a, b), (b, a))])
        return {
            match: one
            if isinstance(one, ItemError)
            else two
            if isinstance(two, ItemError)
            else _Bout(one, two)
            for match, one, two in zip(matches, showings[::2], showings[1::2], strict=True)
        }

    async def _blame(self, results: dict[Match, _Bout | ItemError]) -> dict[int, ItemError]:
        """Finds a few candidates that account for all failed matches, so that the others are still ranked."""
        failed = {match: result for match, result in results.items() if isinstance(result, ItemError)}
        blamed = await self._failing_alone(results)
        failed = {match: error for match, error in failed.items() if blamed.keys().isdisjoint(match)}
        while failed:
            counts = Counter(candidate for match in failed for candidate in match)
            _, _, worst = max((count, self.sizes[one], one) for one, count in counts.items())
            blamed[worst] = next(error for match, error in failed.items() if worst in match)
            failed = {match: error for match, error in failed.items() if worst not in match}
        return blamed

    async def _failing_alone(self, results: dict[Match, _Bout | ItemError]) -> dict[int, ItemError]:
        """Shows each suspect against itself, or a short response could win by breaking all its matches."""
        faults = [match for match, result in results.items() if isinstance(result, ModelFault)]
        cleared = {one for match, result in results.items() if isinstance(result, _Bout) for one in match}
        if not (suspects := sorted({one for match in faults for one in match} - cleared)):
            return {}
        showings = await self.show([(one, one) for one in suspects])
        return {
            one: each for one, each in zip(suspects, showings, strict=True) if isinstance(each, ModelFault)
        }


def strengths(wins: Floats) -> list[float]:
    """Fits Bradley-Terry log-strengths with mean 0, by Newton's method. `wins[a, b]` is a's chance."""
    fitted = np.zeros(len(wins))
    for _ in range(100 if len(wins) else 0):
        expected = 0.5 + np.tanh((fitted[:, None] - fitted) / 2) / 2
        spread = expected * (1 - expected)
        step = np.linalg.solve(
            np.diag(spread.sum(1) + RIDGE) - spread, (wins - expected).sum(1) - RIDGE * fitted
        )
        fitted += step / max(1.0, size := float(np.abs(step).max()))
        if size < 1e-10:
            break
    return [round(float(value), 9) + 0.0 for value in fitted]  # So that equal candidates tie.


def cycles(wins: Floats) -> list[int | None]:
    """Numbers each group of candidates that beat each other in a circle. The others get None."""
    reaches = wins > 0.5
    for middle in range(len(wins)):
        reaches |= reaches[:, middle, None] & reaches[middle]
    numbers: dict[int, int] = {}
    return [
        numbers.setdefault(int(row.argmax()), len(numbers)) if row.any() else None
        for row in reaches & reaches.T
    ]


def combined(details: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Merges a candidate's details from several inputs: the longest, the deepest cut and every warning."""
    return {
        **{name: max((each[name] for each in details), default=0) for name in ("tokens", "truncated_tokens")},
        "warnings": list(dict.fromkeys(warning for each in details for warning in each["warnings"])),
    }


def _summary(bouts: Sequence[_Bout]) -> dict[str, Any]:
    shown = [showing.details for bout in bouts for showing in (bout.forward, bout.backward)]
    firsts = [showing.prob_first for bout in bouts for showing in (bout.forward, bout.backward)]
    return {
        **combined(shown),
        "order_gap": max((bout.order_gap for bout in bouts), default=0.0),
        "prob_first": sum(firsts) / len(firsts) if firsts else 0.5,
    }
