"""Lays out an evaluation as a report for people, and as JSON."""

from dataclasses import asdict
from typing import Any

from rewardserve.models.offline.evaluate.conclusion import conclusion_of
from rewardserve.models.offline.evaluate.evaluate import Evaluation, ScorerMetrics
from rewardserve.models.offline.evaluate.shapes.base import Shape, figure_label, is_share
from rewardserve.models.offline.reports.document import (
    Block,
    Curves,
    Document,
    Intervals,
    PlotSeries,
    Table,
    exactly,
    is_tabulated,
    percent,
    with_interval,
)
from rewardserve.models.offline.stats.estimates import Estimate

REPORT_VERSION = 1


def as_json(found: Evaluation, source: str) -> dict[str, Any]:
    first = found.models[0].figures["accuracy"]
    head = {"version": REPORT_VERSION, "file": source, "conclusion": conclusion_of(found)}
    return head | {"accuracy": first.value, "interval": [first.low, first.high]} | asdict(found)


def as_document(found: Evaluation, shape: Shape, source: str) -> Document:
    body = {
        "Results": _results(found, shape),
        "By subset": _subsets(found, shape),
        "By novelty": _by_novelty(found),
        "Paired tests": _comparisons(found),
        "Best of N": _best_of_n(found, shape),
        "Calibration": _calibration(found),
        "Coverage": _coverage(found),
    }
    return Document(f"Evaluation on {source}", conclusion_of(found), body)


def _coverage(found: Evaluation) -> list[Block]:
    rows = [
        [each.name, each.kind, each.fingerprint, f"{each.coverage.scored} of {found.rows}"]
        for each in found.models
    ]
    blocks: list[Block] = [Table(["Model", "Kind", "Fingerprint", "Rows scored"], rows)]
    for model in found.models:
        blocks += [f"{model.name}: {each}" for each in model.coverage.unscored]
        if cut := model.coverage.truncated:
            blocks.append(f"{model.name}: {cut} row(s) were truncated.")
    whose = " that every model scored" if len(found.models) > 1 else ""
    return [
        *blocks,
        f"Read as {found.shape}. Figures are on the {found.compared_rows} row(s){whose}, of {found.prompts} "
        "prompt(s), with 95% intervals.",
    ]


def _results(found: Evaluation, shape: Shape) -> list[Block]:
    scorers = _scorers(found)
    names = list(found.models[0].figures)
    rows = [[figure_label(name), *(_shown(name, each.figures[name]) for each in scorers)] for name in names]
    alike = [name for name in names if is_share(name) == is_share(found.headline)]
    values = [[each.figures[name] for name in alike] for each in scorers]
    return [
        Table(["", *(each.name for each in scorers)], rows),
        _plot(found, found.headline, [*map(figure_label, alike)], values, [*map(found.chance.get, alike)]),
        shape.explanation,
        *found.notes,
        *(f"{model.name}: {note}" for model in found.models for note in model.notes),
    ]


def _subsets(found: Evaluation, shape: Shape) -> list[Block]:
    scorers, blocks = _scorers(found), list[Block]()
    labels = [subset or "(none)" for subset in found.subsets]
    for figure in shape.by_subset if found.subsets else ():
        values = [[each.subsets[subset][figure] for subset in found.subsets] for each in scorers]
        rows = [
            [label, str(estimates[0].rows), *(_shown(figure, each) for each in estimates)]
            for label, *estimates in zip(labels, *values, strict=True)
        ]
        blocks.append(Table([figure_label(figure), "Rows", *(each.name for each in scorers)], rows))
        if figure == shape.by_subset[0]:
            chances = [each[figure] for each in found.chance_by_subset.values()]
            blocks.append(_plot(found, figure, labels, values, chances))
    return blocks


def _by_novelty(found: Evaluation) -> list[Block]:
    rows, plots = [], []
    for model in (each for each in found.models if each.by_novelty):
        bins = model.by_novelty
        labels = [f"{each.low:g} to {each.high:g}" for each in bins]
        for label, each in zip(labels, bins, strict=True):
            rows.append([model.name, label, str(each.rows), _shown("accuracy", each.accuracy)])
        series, chances = (
            [PlotSeries(model.name, [each.accuracy for each in bins])],
            [each.chance for each in bins],
        )
        plots.append(
            Intervals(labels, series, "The bars are 95% intervals.", chances, "chance", in_percent=True)
        )
    meaning = "A row's novelty is that of its most unusual response."
    return [Table(["Model", "Novelty", "Rows", "Accuracy"], rows), *plots, meaning] if rows else []


def _comparisons(found: Evaluation) -> list[Block]:
    rows = [
        [each.first, each.second, _shown(found.headline, each.difference, "+"), _p_value(each.p_value)]
        for each in found.comparisons
    ]
    meaning = "p is how often equally good models would differ as much, uncorrected for the number of tests."
    header = ["First", "Second", f"{figure_label(found.headline)}: first less second", "p"]
    return [Table(header, rows), meaning] if rows else []


def _best_of_n(found: Evaluation, shape: Shape) -> list[Block]:
    if (bounds := found.best_of_n) is None:
        return []
    in_percent, sizes = shape.best_of_n == "accuracy", bounds.n
    series = [
        *(PlotSeries(each.name, each.best_of_n, sizes) for each in _scorers(found)),
        PlotSeries("chance", [bounds.random] * len(sizes), sizes, is_reference=True),
        PlotSeries("oracle", bounds.oracle, sizes, is_reference=True),
    ]
    shown = {n: at for at, n in enumerate(sizes) if is_tabulated(n, sizes[-1])}
    rows = [
        [str(n), *(with_interval(each.values[at], in_percent=in_percent, digits=2) for each in series)]
        for n, at in shown.items()
    ]
    ticks = [*shown] if sizes[-1] <= 16 else []
    return [
        Table(["N", *(each.name for each in series)], rows),
        Curves(series, "N", f"{shape.best_of_n} of the pick", in_percent, ticks),
        f"The {shape.best_of_n} of the best-scored of N responses. Among equal scores the pick is random.",
    ]


def _calibration(found: Evaluation) -> list[Block]:
    if not (measured := [(each.name, each.calibration) for each in found.models if each.calibration]):
        return []
    rows, bins, curves = [], [], []
    for name, each in measured:
        losses = [with_interval(each.log_loss), with_interval(each.brier), percent(each.expected_error)]
        rows.append([name, *losses, "none" if each.temperature is None else f"{each.temperature:.3g}"])
        for one in each.bins:
            figures = [str(one.comparisons), percent(one.confidence), _shown("accuracy", one.accuracy)]
            bins.append([name, f"{one.low:.0%} to {one.high:.0%}", *figures])
        confidences = [100 * one.confidence for one in each.bins]
        curves.append(PlotSeries(name, [one.accuracy for one in each.bins], confidences))
    curves += [
        PlotSeries("chance (50%)", [exactly(0.5)] * 2, [50, 100], is_reference=True),
        PlotSeries("calibrated", [exactly(0.5), exactly(1)], [50, 100], is_reference=True),
    ]
    return [
        Table(["Model", "Log loss", "Brier score", "Calibration error", "Best temperature"], rows),
        "Always saying 50% has a log loss of 0.693 and a Brier score of 0.250. A temperature above 1 "
        "means that the model is too sure.",
        Table(["Model", "Confidence", "Comparisons", "Mean confidence", "Right"], bins),
        Curves(curves, "confidence, in %", "how often the model is right", in_percent=True),
    ]


def _plot(
    found: Evaluation,
    figure: str,
    labels: list[str],
    values: list[list[Estimate]],
    chances: list[float | None],
) -> Intervals:
    series = [
        PlotSeries(each.name, estimates, is_reference=each is found.longer_wins)
        for each, estimates in zip(_scorers(found), values, strict=True)
    ]
    levels = {_shown(figure, exactly(each)) for each in chances if each is not None}
    name = f"chance ({levels.pop()})" if len(levels) == 1 else "chance"
    return Intervals(labels, series, "The bars are 95% intervals.", chances, name, is_share(figure))


def _scorers(found: Evaluation) -> list[ScorerMetrics]:
    return [*found.models, *filter(None, [found.longer_wins])]


def _shown(figure: str, estimate: Estimate, sign: str = "") -> str:
    return with_interval(estimate, in_percent=is_share(figure), sign=sign)


def _p_value(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.2g}"
