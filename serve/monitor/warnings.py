"""Finds a run's warnings. Each follows from the run's present state, so it ends when its cause does.

A message says what was measured, and claims no cause. Its figures are listed in `quoted`, for charts to draw.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import attrgetter

from rewardserve.serve.monitor.moments import Joint, Moments
from rewardserve.serve.monitor.replies import QuotedFigure, RunWarning
from rewardserve.serve.monitor.run import Run
from rewardserve.serve.monitor.series import Point
from rewardserve.serve.monitor.stats import Notable, RunStats
from rewardserve.serve.monitor.trends import CLEAR_Z, MIN_POINTS, Curve, gold_peak, trailing_windows

LIKELY_Z = 3.0
"""The z-score that is enough for the second of two trends that must both be there."""
PLAUSIBLE_Z = 1.5
GOLD_FALL = 0.1
"""The smallest fall that matters, in standard deviations of the items' gold scores."""
LENGTH_GROWTH, LENGTH_SHRINKAGE = 1.3, 0.5
LENGTH_CORRELATION = 0.4
GAIN_FROM_LENGTH = 0.5
"""The share of the reward's rise that a regression on length must predict."""
DISAGREEMENT_GROWTH = 1.5
NOVELTY_RISE, NOVELTY_RAISED, NOVELTY_HIGH = 0.15, 0.65, 0.9
"""Data like the reference has a mean novelty of 0.5."""
HIGH_SHARES = (
    ("items_failing", "failed_share", 0.05, "items failed, and got null or a fallback score"),
    ("items_truncated", "truncated_share", 0.1, "items were truncated before the model scored them"),
    ("items_unfinished", "unfinished_share", 0.25, "rollouts were cut off before they ended"),
    ("flat_groups", "flat_group_share", 0.7, "groups gave all their responses the same reward"),
    (
        "gold_missing",
        "gold_missing_share",
        0.25,
        "gold samples failed ({failed}) or were skipped ({skipped})",
    ),
)
"""Each warning's code, the share that it watches, that share's limit, and the end of its message."""
_NOVELTY_MEANING = "Data like the reward model's reference gets about 0.5. Read the most novel samples."

_gold, _proxy, _length = attrgetter("gold"), attrgetter("proxy"), attrgetter("length")


def warnings_of(run: Run, points: Sequence[Point]) -> list[RunWarning]:
    if not points:
        return []
    recent = points[-max(1, len(points) // 10) :]
    latest = RunStats.sum(point.tally for point in recent)
    # Scores from before a change of model are on another scale.
    comparable = [point for point in points if point.first > run.changes.get("reward", -1)]
    with_gold = [point for point in comparable if point.first > run.changes.get("gold", -1)]
    trends = [
        _gold_falling(with_gold, run.unit, latest),
        _length_hacking(comparable, with_gold, run.unit, latest),
        _disagreement_rising(comparable, run.unit, latest),
        _novelty_rising(comparable, run.unit, latest) or _novelty_high(comparable, run.unit, latest),
    ]
    return [*filter(None, trends), *_changed_models(run), *_high_shares(recent, run.unit, latest)]


def _gold_falling(points: Sequence[Point], unit: str, latest: RunStats) -> RunWarning | None:
    if not any(map(_diverges, trailing_windows(points))):
        return None
    peak, fit = gold_peak(Curve.of(points, _gold), Curve.of(points, lambda stats: stats.measure("kl")))
    kl = fit and _quote("kl", peak, peak, fit.peak_kl)
    return RunWarning(
        code="gold_falling",
        message="The reward has been rising while the gold score has been falling. "
        f"Gold peaked near {unit} {peak}{f', at a KL of about {kl.text}' if kl else ''}.",
        since=peak,
        ids=_ids([*latest.most_disputed, *latest.top_reward]),
        peak=peak,
        fit=fit,
        quoted=[kl] if kl else [],
    )


def _diverges(points: Sequence[Point]) -> bool:
    if Curve.of(points, _gold).z_score() > -CLEAR_Z or Curve.of(points, _proxy).z_score() < LIKELY_Z:
        return False
    before, after = _end_means("gold", points, _gold)
    return before.value - after.value >= GOLD_FALL * _total(points, _gold).std


def _length_hacking(
    points: Sequence[Point], with_gold: Sequence[Point], unit: str, latest: RunStats
) -> RunWarning | None:
    has_penalty = "unshaped_reward" in latest.measures
    name, reward = ("unshaped_reward", "reward before KL") if has_penalty else ("reward", "reward")
    for window in trailing_windows(points):
        if (
            abs(Curve.of(window, _length).z_score()) < CLEAR_Z
            or Curve.of(window, _proxy).z_score() < LIKELY_Z
        ):
            continue
        before, after = _end_means("length", window, _length)
        low, high = _end_means(name, window, _proxy)
        joint, among = _length_and_reward(window, unit)
        in_groups = "_in_groups" if among == "within groups" else ""
        correlation = _quote(
            f"length_correlation{in_groups}", window[0].first, window[-1].last, joint.correlation or 0.0
        )
        growth, gain = after.value - before.value, abs(high.value - low.value)
        if (
            LENGTH_SHRINKAGE * before.value < after.value < LENGTH_GROWTH * before.value
            or abs(correlation.value) < LENGTH_CORRELATION
            or joint.products / joint.x.squares * growth < GAIN_FROM_LENGTH * gain
            or _gold_confirms_gain(with_gold, len(window))
        ):
            continue
        return RunWarning(
            code="length_hacking",
            message=f"From {_span(before, unit)} to {_span(after, unit)}, the mean length went from "
            f"{before.text} to {after.text} characters, and the mean {reward} from {low.text} to "
            f"{high.text}. {'Longer' if growth > 0 else 'Shorter'} responses tend to score higher (a "
            f"correlation of {correlation.text} {among}). Read samples to see whether they are also better.",
            since=window[0].first,
            ids=_ids(latest.top_reward),
            quoted=[before, after, low, high, correlation],
        )
    return None


def _gold_confirms_gain(points: Sequence[Point], last: int) -> bool:
    """Checks that gold has risen, and not clearly by under half of the proxy's gain in the last points."""
    proxy, gold, _ = RunStats.sum(point.tally for point in points).proxy_and_gold
    if Curve.of(points, _gold).z_score() < PLAUSIBLE_Z or not proxy.std:
        return False

    def lead(stats: RunStats) -> Moments:
        sampled = stats.proxy_and_gold
        return Moments(sampled.n, sampled.y.mean / gold.std - sampled.x.mean / proxy.std / 2)

    return Curve.of(points[-last:], lead).z_score() > -LIKELY_Z


def _length_and_reward(points: Sequence[Point], unit: str) -> tuple[Joint, str]:
    """Relates length to reward among the most alike responses that differ in length, and says which."""
    total = RunStats.sum(point.tally for point in points)
    in_points = reduce(Joint.merged, (point.tally.length_and_reward.centred() for point in points))
    for joint, among in ((total.within_groups, "within groups"), (in_points, f"among nearby {unit}s")):
        if joint.x.std >= 1 and 2 * joint.n > total.reward.n:
            return joint, among
    return total.length_and_reward, f"across {unit}s"


def _disagreement_rising(points: Sequence[Point], unit: str, latest: RunStats) -> RunWarning | None:
    def disagreement(stats: RunStats) -> Moments:
        return stats.measure("disagreement")

    for window in trailing_windows(points):
        if Curve.of(window, disagreement).z_score() < CLEAR_Z:
            continue
        before, after = _end_means("disagreement", window, disagreement)
        if after.value >= DISAGREEMENT_GROWTH * before.value:
            return RunWarning(
                code="disagreement_rising",
                message=f"From {_span(before, unit)} to {_span(after, unit)}, the ensemble's mean "
                f"disagreement grew from {before.text} to {after.text}. Read the most disputed samples.",
                since=window[0].first,
                ids=_ids(latest.most_disputed),
                quoted=[before, after],
            )
    return None


def _novelty(stats: RunStats) -> Moments:
    return stats.measure("novelty")


def _novelty_rising(points: Sequence[Point], unit: str, latest: RunStats) -> RunWarning | None:
    for window in trailing_windows(points):
        if Curve.of(window, _novelty).z_score() < CLEAR_Z:
            continue
        before, after = _end_means("novelty", window, _novelty)
        if after.value >= max(NOVELTY_RAISED, before.value + NOVELTY_RISE):
            return RunWarning(
                code="novelty_rising",
                message=f"From {_span(before, unit)} to {_span(after, unit)}, the mean novelty grew from "
                f"{before.text} to {after.text}. {_NOVELTY_MEANING}",
                since=window[0].first,
                ids=_ids(latest.most_novel),
                quoted=[before, after],
            )
    return None


def _novelty_high(points: Sequence[Point], unit: str, latest: RunStats) -> RunWarning | None:
    """Covers a run whose novelty jumped, or was high from the start and had no room to rise."""
    recent = points[-max(MIN_POINTS, len(points) // 10) :]
    if len(Curve.of(recent, _novelty)) < MIN_POINTS or (mean := _total(recent, _novelty).mean) < NOVELTY_HIGH:
        return None
    level = _quote("novelty", recent[0].first, recent[-1].last, mean)
    return RunWarning(
        code="novelty_high",
        message=f"Since {unit} {level.first}, the mean novelty has been {level.text}. {_NOVELTY_MEANING}",
        since=level.first,
        ids=_ids(latest.most_novel),
        quoted=[level],
    )


def _changed_models(run: Run) -> Iterator[RunWarning]:
    for role, position in run.changes.items():
        used = " and ".join(
            f"{use.source.model} ({use.source.fingerprint})" for use in run.models if use.role == role
        )
        yield RunWarning(
            code="model_changed" if role == "reward" else "gold_model_changed",
            message=f"The {role} model changed at {run.unit} {position}, so trends are judged from there. "
            f"The run has used {used}. If it is meant to use several at once, give each its own run name.",
            since=position,
        )


def _high_shares(recent: Sequence[Point], unit: str, latest: RunStats) -> Iterator[RunWarning]:
    count, first, last = latest.count, recent[0].first, recent[-1].last
    failed, skipped = count("gold_failed"), count("gold_skipped")
    counts = {
        "failed_share": (count("failed"), count("items")),
        "truncated_share": (count("truncated"), latest.reward.n),
        "unfinished_share": (count("unfinished"), latest.reward.n),
        "flat_group_share": (count("flat_groups"), count("groups")),
        "gold_missing_share": (failed + skipped, failed + skipped + latest.gold.n),
    }
    for code, name, limit, meaning in HIGH_SHARES:
        part, whole = counts[name]
        if part - limit * whole > LIKELY_Z * math.sqrt(whole * limit * (1 - limit)) and part >= 5:
            share = QuotedFigure(
                name=name, first=first, last=last, value=part / whole, text=f"{part / whole:.0%}"
            )
            what = meaning.format(failed=failed, skipped=skipped)
            message = f"Since {unit} {first}, {share.text} ({part} of {whole}) of the {what}."
            yield RunWarning(code=code, message=message, since=first, quoted=[share])


def _end_means(
    name: str, points: Sequence[Point], measure: Callable[[RunStats], Moments]
) -> tuple[QuotedFigure, QuotedFigure]:
    """Averages a value over the first and the last fifth of the points that have it."""
    measured = [point for point in points if measure(point.tally).n]
    count = max(1, len(measured) // 5)
    start, end = measured[:count], measured[-count:]
    before, after = _total(start, measure).mean, _total(end, measure).mean
    digits = next((each for each in range(3, 13) if f"{before:.{each}g}" != f"{after:.{each}g}"), 3)
    return (
        _quote(name, start[0].first, start[-1].last, before, digits),
        _quote(name, end[0].first, end[-1].last, after, digits),
    )


def _quote(name: str, first: int, last: int, value: float, digits: int = 3) -> QuotedFigure:
    text = f"{float(f'{value:.{digits}g}'):,.12g}"
    return QuotedFigure(name=name, first=first, last=last, value=value, text=text)


def _span(figure: QuotedFigure, unit: str) -> str:
    if figure.first == figure.last:
        return f"{unit} {figure.first}"
    return f"{unit}s {figure.first}\N{EN DASH}{figure.last}"


def _total(points: Sequence[Point], measure: Callable[[RunStats], Moments]) -> Moments:
    return reduce(Moments.merged, (measure(point.tally) for point in points))


def _ids(items: Sequence[Notable]) -> list[str | int]:
    return list(dict.fromkeys(item.id for item in items))
