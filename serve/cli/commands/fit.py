"""Fit a Bradley-Terry head on a frozen backbone, from pairs, rankings or ratings."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from rewardserve.models.core.errors import RewardError
from rewardserve.models.offline.data import read_records
from rewardserve.models.offline.data.preferences import REWARD, Grading, Preferences, read_preferences
from rewardserve.serve.cli.file_flags import FILE_HELP, add_file_flags, count, options_from, records_from
from rewardserve.serve.cli.flags import add_model_flags, catalog_from
from rewardserve.serve.cli.terminal import ProgressBar, print_table

_REPORT_VERSION = 1
_WHY_NO_URL = (
    "fit cannot use --url: it trains on the backbone's hidden states and saves the backbone's weights with "
    "the head, and a server gives out neither. Name the model, on a machine that can hold it"
)


def add_arguments(parser: ArgumentParser) -> None:
    add_model_flags(parser, without=["novelty"])
    add = parser.add_argument
    add("file", metavar="FILE", help=FILE_HELP)
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="a new folder for the fitted model")
    grade = parser.add_mutually_exclusive_group().add_argument
    grade("--ratings", type=_names, default=[], metavar="COLUMN,...", help="grades where higher is better")
    grade("--ranks", type=_names, default=[], metavar="COLUMN,...", help="grades where lower is better")
    grade("--best-first", action="store_true", help="each row's responses are listed from best to worst")
    add("--ensemble", type=count, default=0, metavar="N", help="fit N heads on bootstrap samples")
    add("--subset", action="append", default=[], help="train only on this subset; may be repeated")
    add("--test", metavar="FILE", help="like FILE but on other prompts, to measure the result on")
    add("--seed", type=int, default=0, help="for the split and the samples (default: 0)")
    add("--cache", type=Path, metavar="DIR", help="keeps the backbone's states for a later or resumed run")
    add("--credit", default="", metavar="TEXT", help="who made the data, for the model card")
    add("--test-credit", default="", metavar="TEXT", help="who made the test data")
    add("--name", help="which model, where the settings file has several")
    add("--url", help="not possible: a server gives out neither hidden states nor weights")
    add_file_flags(parser)
    add("--json", action="store_true", help="print the result as JSON")


def run(arguments: Namespace) -> None:
    if arguments.url:
        raise RewardError(_WHY_NO_URL)
    if arguments.ensemble == 1:
        raise RewardError("--ensemble needs at least 2 heads")
    _check_output(arguments.output, arguments.cache)
    grading = Grading(arguments.ratings, arguments.ranks, arguments.best_first)
    data, test = read_preferences(records_from(arguments), grading, arguments.subset), None
    if arguments.test:
        test = read_preferences(
            read_records(arguments.test, arguments.columns, encoding=arguments.encoding), grading
        )
    card = _fit(arguments, data, test)
    if arguments.json:
        print(json.dumps({"version": _REPORT_VERSION, "output": str(arguments.output), **card}, indent=2))
    else:
        _show(card, arguments.output)


def _check_output(folder: Path, cache: Path | None) -> None:
    """Checks, before any work, that the model can be saved beside the folder and then take its place."""
    if not folder.parent.is_dir():
        raise RewardError(f"there is no folder {folder.parent} to write {folder.name} in")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise RewardError(f"{folder} exists; give a new or an empty folder")
    if os.path.ismount(real := folder.resolve()):
        raise RewardError(f"{folder} is a mount point; give a new folder inside it")
    if not os.access(real.parent, os.W_OK):
        raise RewardError(f"{real.parent} cannot be written to, so {folder} cannot be made there")
    if cache and cache.resolve().is_relative_to(real):
        raise RewardError(f"the cache must be outside {folder}, which is to hold only the model")


def _fit(arguments: Namespace, data: Preferences, test: Preferences | None) -> dict[str, Any]:
    catalog = catalog_from(arguments)
    from rewardserve.models.checkpoints.fitted_model import (  # They need torch.
        NOVELTY_FILE,
        open_base,
        save_fitted,
    )
    from rewardserve.models.offline.fit.features import Features
    from rewardserve.models.offline.fit.fit import FitJob
    from rewardserve.models.offline.fit.novelty import save_novelty
    from rewardserve.models.offline.novelty import ReferenceSplit

    job = FitJob(data, test, arguments.ensemble, arguments.seed)
    split = ReferenceSplit.of(data.responses)
    settings = catalog.chosen(arguments.name)[-1]
    base = open_base(settings)
    try:
        features = Features(base, settings, arguments.cache)
    except OSError as error:
        raise RewardError(f"the cache {arguments.cache} cannot be used: {error.strerror}") from error
    options = settings.defaults.choose(**options_from(arguments))
    with ProgressBar(settings.name, "responses") as progress:
        states = features.of(job.examples, options, progress)
    head = job.run(states)
    head.card.update(base=base.checkpoint.path, revision=base.checkpoint.revision)
    engine = {"dtype": features.engine.dtype, "quantization": features.engine.quantization}
    head.card["training"].update(engine, truncated=features.truncated, credit=arguments.credit)
    if test:
        head.card["evaluation"]["credit"] = arguments.test_credit
    add_novelty = partial(save_novelty, split.summarise(states), features.engine)
    save_fitted(base, head, arguments.output.resolve(), add_novelty)
    print(*split.notes(), file=sys.stderr)
    return {**head.card, "novelty": str(arguments.output / NOVELTY_FILE)}


def _show(card: Mapping[str, Any], folder: Path) -> None:
    training, evaluation = card["training"], card.get("evaluation")
    header = ["Objective", "Pairs", "Prompts", "Penalty", "Held out", "Longer wins"]
    rows = []
    for name, figures in training.get("objectives", {REWARD: training}).items():
        shares = [f"{figures[key]:.1%}" for key in ("held_out_accuracy", "longer_wins")]
        rows.append(
            [name, f"{figures['pairs']:,}", f"{figures['prompts']:,}", f"{figures['penalty']:g}", *shares]
        )
        if evaluation:
            test = evaluation.get("objectives", {REWARD: evaluation})[name]
            rows[-1] += [f"{test['pairs']:,}", f"{test['accuracy']:.1%}", f"{test['longer_wins']:.1%}"]
    print_table(header + (["Test pairs", "Test", "Longer wins"] if evaluation else []), rows)
    heads, responses = len(card["labels"]), training["responses"]
    print(f"\nFitted {heads} head(s) on {responses:,} responses of {training['rows']:,} rows.")
    if unused := training["unused_responses"]:
        print(f"{unused:,} more were in no pair: they had no grade, or no other candidate differed in grade.")
    if training["truncated"]:
        print(f"{training['truncated']:,} inputs were truncated.")
    print(f"Serve it with: rewardserve serve {folder}")
    print(f"To see when it is guessing, add: --novelty {card['novelty']}")


def _names(text: str) -> list[str]:
    return text.split(",")
