"""Fits a Bradley-Terry head on a frozen chat model: `python -m rewardserve.models.quality.fit --help`.

The demo's head was made with this. Its card, in the file's metadata, records the data and the settings.
"""

import argparse
import json
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from rewardserve.models.checkpoints.checkpoint import Checkpoint
from rewardserve.models.checkpoints.fitted_head import FittedHead
from rewardserve.models.checkpoints.layouts.base import Layout
from rewardserve.models.engine.settings import EngineSettings
from rewardserve.models.errors import LoadError, RewardError
from rewardserve.models.quality.bradley_terry import fit_reward
from rewardserve.models.quality.features import Features
from rewardserve.models.quality.preferences import PreferenceRow, accuracy, longer_wins, read_preferences


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    try:
        head = _fit(arguments)
    except RewardError as error:
        sys.exit(f"error: {error}")
    head.write(arguments.output)
    print(json.dumps(head.card, indent=2))


def _fit(arguments: argparse.Namespace) -> FittedHead:
    if not arguments.output.parent.is_dir():
        raise LoadError(f"there is no folder {arguments.output.parent} to write the head in")
    rows = read_preferences(arguments.file, arguments.subset)
    tests = read_preferences(arguments.test) if arguments.test else []
    if leaked := {row.prompt for row in rows} & {row.prompt for row in tests}:
        raise LoadError(f"{len(leaked)} prompts of {arguments.test} are also in the training data")
    base = Checkpoint(arguments.base, arguments.revision)
    features = Features(Layout(base), EngineSettings(dtype=arguments.dtype), arguments.cache)
    fit = fit_reward(*_states(features, rows), [row.prompt for row in rows])
    training = {
        "pairs": len(rows),
        "prompts": len({row.prompt for row in rows}),
        "subsets": sorted({row.subset for row in rows}),
        "dtype": features.engine.dtype,
        "penalty": fit.penalty,
        "held_out_accuracy": fit.held_out_accuracy,
        "longer_wins": longer_wins(rows),
        "credit": arguments.credit,
    }
    card: dict[str, Any] = {"base": base.path, "revision": base.revision, "training": training}
    if tests:
        card["evaluation"] = {**_evaluate(fit.weight, features, tests), "credit": arguments.test_credit}
    return FittedHead(fit.weight[None], card)


def _states(features: Features, rows: Sequence[PreferenceRow]) -> tuple[Tensor, Tensor]:
    states = features.of([(row.prompt, response) for row in rows for response in (row.chosen, row.rejected)])
    return states[0::2], states[1::2]


def _evaluate(weight: Tensor, features: Features, rows: Sequence[PreferenceRow]) -> dict[str, Any]:
    chosen, rejected = _states(features, rows)
    margins = ((chosen - rejected) @ weight).tolist()

    def measure(subset: str | None) -> dict[str, float]:
        kept = [at for at, row in enumerate(rows) if subset in (None, row.subset)]
        return {
            "pairs": len(kept),
            "accuracy": accuracy([margins[at] for at in kept]),
            "longer_wins": longer_wins([rows[at] for at in kept]),
        }

    return {
        **measure(None),
        "subsets": {name: measure(name) for name in sorted({row.subset for row in rows})},
    }


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Fit a Bradley-Terry head on a frozen chat model.")
    parser.add_argument("base", help="a chat model: a hub name or a folder")
    parser.add_argument("file", type=Path, help="JSON Lines with prompt, chosen and rejected")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the head's .safetensors file")
    parser.add_argument("--revision", help="of the base, on the hub")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--subset", action="append", default=[], help="use only these rows; may be repeated")
    parser.add_argument("--credit", default="", help="who made the data, for the head's card")
    parser.add_argument("--test", type=Path, help="preferences on other prompts, to measure the head on")
    parser.add_argument("--test-credit", default="", help="who made the test data")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the model's states between runs")
    return parser


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("rewardserve").setLevel(logging.INFO)
    main()
