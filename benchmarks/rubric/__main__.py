"""Measures how well a rubric model on local weights decides criteria, and how many tokens it computes.

    python -m benchmarks.rubric HuggingFaceTB/SmolLM2-360M-Instruct

The decisions are model-labelled. Each criterion is true of exactly one of its prompt's two responses, so a
judge that ignores the response is at chance, which is 0.5 for every figure. The first response is the better
one, so the last counts show whether the judge goes by that, and ignores the criterion.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rewardserve.models import RewardModel, load

DECISIONS = Path(__file__).with_name("decisions.jsonl")
RESAMPLES = 2000
CONVERSATION_TOKENS = 1000
CRITERIA = 20


def figures(met: NDArray[np.float64], labels: NDArray[np.bool_]) -> dict[str, float]:
    """Takes arrays of [prompts, 2 responses, criteria]."""
    gaps = met[labels][:, None] - met[~labels]
    paired = np.where(labels, met, -met).sum(1)
    return {
        "AUROC": float((np.sign(gaps).mean() + 1) / 2),
        "accuracy at 0.5": float(((met > 0.5) == labels).mean()),
        "the right one of two responses": float((np.sign(paired).mean() + 1) / 2),
    }


def report_agreement(model: RewardModel, rows: list[dict[str, Any]]) -> None:
    pairs = [{name: row[name] for name in ("prompt", "response", "rubric")} for row in rows]
    judged = [[each["met"] for each in details["criteria"]] for details in model.score(pairs).details]
    met = np.reshape(judged, (len(rows) // 2, 2, -1))
    labels = np.reshape([row["met"] for row in rows], met.shape)
    draws = np.random.default_rng(0).integers(len(met), size=(RESAMPLES, len(met)))
    resampled = [figures(met[draw], labels[draw]) for draw in draws]
    print(f"{met.size} decisions; {(met > 0.5).sum()} over 0.5; met from {met.min():.2f} to {met.max():.2f}")
    for name, value in figures(met, labels).items():
        low, high = np.quantile([each[name] for each in resampled], [0.025, 0.975])
        print(f"{name}: {value:.2f} (95% interval over prompts: {low:.2f} to {high:.2f})")
    favours_better = met[:, 0] > met[:, 1]
    for words, chosen in (("better", labels[:, 0]), ("worse", labels[:, 1])):
        count = f"{favours_better[chosen].sum()} of {chosen.sum()}"
        print(f"criteria true of the {words} response that are higher for the better one: {count}")


def report_tokens(model: RewardModel, rows: list[dict[str, Any]]) -> None:
    rubric = [each for row in rows[::2] for each in row["rubric"]][:CRITERIA]
    words = 5 * " ".join(row["response"] for row in rows).split()
    pair = {"prompt": "Tell me all that you know.", "response": "", "rubric": rubric[:1]}

    def tokens_of_one() -> int:
        return len(model.render([pair]).inputs[0].token_ids)

    empty = tokens_of_one()
    while tokens_of_one() - empty < CONVERSATION_TOKENS:
        pair["response"] = f"{pair['response']} {words.pop()}"
    one, usage = tokens_of_one(), model.score([{**pair, "rubric": rubric}]).usage
    print(f"one criterion: {one} tokens; {CRITERIA}: {usage.computed_tokens} computed of {usage.tokens}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--prefix-cache-mb", type=int, default=0)
    arguments = parser.parse_args()
    rows = [json.loads(line) for line in DECISIONS.read_text().splitlines()]
    with load(arguments.model, kind="rubric", prefix_cache_mb=arguments.prefix_cache_mb) as model:
        report_agreement(model, rows)
        report_tokens(model, rows)


if __name__ == "__main__":
    main()
