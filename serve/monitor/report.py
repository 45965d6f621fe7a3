"""Builds the reply of `/runs/{run}` from a run's stored statistics."""

from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Any

import numpy as np

from rewardserve.models.offline.stats.estimates import Statistic, pearson
from rewardserve.serve.monitor.moments import Joint, Moments
from rewardserve.serve.monitor.replies import Figures, Resumed, RunReply, RunWarning, SeriesPoint, UsedModel
from rewardserve.serve.monitor.run import Run
from rewardserve.serve.monitor.series import Point
from rewardserve.serve.monitor.stats import RunStats
from rewardserve.serve.monitor.trends import MIN_POINTS
from rewardserve.serve.monitor.warnings import warnings_of


def report_on(run: Run) -> RunReply:
    series, total = run.snapshot()
    points = series.in_order()
    warnings = warnings_of(run, points)
    return RunReply(
        conclusion=[_on_warnings(warnings, len(points)), _on_gold(points, total.proxy_and_gold)],
        run=run.name,
        started=datetime.fromtimestamp(run.started, timezone.utc),
        updated=datetime.fromtimestamp(run.updated, timezone.utc),
        unit=run.unit,
        last=run.furthest,
        items=total.count("items"),
        warnings=warnings,
        models=[
            UsedModel(role=use.role, first=use.first, last=use.last, **use.source._asdict())
            for use in sorted(run.models, key=lambda use: (use.first, use.role == "gold"))
        ],
        resumed=[Resumed(**each._asdict()) for each in run.resumptions],
        total=Figures(**_figures(total)),
        series=[SeriesPoint(first=point.first, last=point.last, **_figures(point.tally)) for point in points],
    )


def _on_warnings(warnings: Sequence[RunWarning], points: int) -> str:
    if warnings:
        return f"This run has {len(warnings)} warning(s). Read some of its responses before you trust it."
    if points < MIN_POINTS:
        return "This run has no warnings, but it is still too short to show a trend."
    return "This run shows none of the signs of trouble that the monitor looks for."


def _on_gold(points: Sequence[Point], total: Joint) -> str:
    if not total.n:
        return "No gold model has scored it, so nothing here shows whether the responses really improve."
    if (interval := _gold_interval(points, total)) is None:
        return "The scores are too few or too alike to tell whether the reward agrees with gold."
    low, high = interval
    verdict = "better than" if low > 0 else "worse than" if high < 0 else "no better than"
    return (
        f"The reward is {verdict} chance at predicting gold: their correlation is {total.correlation:.2f} "
        f"(95% interval {low:.2f} to {high:.2f}), where guessing would get 0."
    )


def _gold_interval(points: Sequence[Point], total: Joint) -> tuple[float, float] | None:
    """Counts each point as one draw, since the items of one step share prompts and a policy."""
    if total.correlation is None or not (total.x.std and total.y.std):
        return None
    terms, x_unit, y_unit = [], total.x.std, total.y.std
    for x, y, products in (point.tally.proxy_and_gold for point in points):
        a, b = (x.mean - total.x.mean) / x_unit, (y.mean - total.y.mean) / y_unit
        spreads = [
            0,
            0,
            0,
            x.squares / x_unit / x_unit,
            y.squares / y_unit / y_unit,
            products / x_unit / y_unit,
        ]
        terms.append(x.n * np.array([1, a, b, a * a, b * b, a * b]) + spreads)
    return Statistic(np.array(terms), pearson, limits=(-1, 1)).estimate(np.arange(len(terms))).interval


def _figures(stats: RunStats) -> dict[str, Any]:
    count = stats.count
    return {
        "items": count("items"),
        "failed": count("failed"),
        "reward": _spread(stats.reward),
        "length": _spread(stats.length),
        "length_correlation": stats.length_and_reward.correlation,
        "length_correlation_in_groups": stats.within_groups.correlation,
        "truncated_share": _share(count("truncated"), stats.reward.n),
        "unfinished_share": _share(count("unfinished"), stats.reward.n),
        "groups": count("groups"),
        "flat_group_share": _share(count("flat_groups"), count("groups")),
        "components": {name: _spread(moments) for name, moments in stats.components.items()},
        "disagreement": _spread(stats.measure("disagreement")),
        "novelty": _spread(stats.measure("novelty")),
        "kl": _spread(stats.measure("kl")),
        "unshaped_reward": _spread(stats.measure("unshaped_reward")),
        "gold": _spread(stats.gold),
        "gold_correlation": stats.proxy_and_gold.correlation,
        "gold_failed": count("gold_failed"),
        "gold_skipped": count("gold_skipped"),
        "top_reward": [item._asdict() for item in stats.top_reward],
        "most_disputed": [item._asdict() for item in stats.most_disputed],
        "most_novel": [item._asdict() for item in stats.most_novel],
    }


def _spread(moments: Moments) -> dict[str, float] | None:
    return {"count": moments.n, "mean": moments.mean, "std": moments.std} if moments.n else None


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
