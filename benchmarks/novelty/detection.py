"""Measures how well novelty tells unusual responses from held-out ones, on a real model.

The test prompts are cut in two. One half compares ways of measuring novelty, and the other half gives the
figures of the one that rewardserve uses.
"""

import argparse
import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from benchmarks.arguments import positive
from benchmarks.novelty.samples import HELD_OUT, is_short, make_samples, paris
from benchmarks.tables import table
from rewardserve.models.checkpoints.fitted_model import open_base
from rewardserve.models.checkpoints.novelty.measure import Landmarks, StateSummary
from rewardserve.models.kinds import parse_settings
from rewardserve.models.offline.data.examples import Example
from rewardserve.models.offline.fit.features import Features
from rewardserve.models.offline.novelty import ReferenceSplit
from rewardserve.models.offline.target import Progress

Values = NDArray[np.float64]
Distance = Callable[[Tensor], Tensor]
_CHOOSING, _REPORTING = slice(0, None, 2), slice(1, None, 2)
_NEAR_LENGTH = 1.15
_REFERENCE_SIZES, _TRIALS = (20, 200), 100


def auroc(unusual: Values, usual: Values, among: NDArray[np.bool_] | bool = True) -> float:
    """Gives the share of the comparisons `among` in which the unusual one is higher. A tie counts half."""
    return float(((np.sign(unusual[:, None] - usual) + 1) / 2).mean(where=among))


def methods(reference: Tensor, landmarks: Landmarks) -> dict[str, Distance]:
    units = normalize(reference)
    return {
        "Excess distance, as used": landmarks.measure(),
        "Nearest neighbour": lambda states: torch.cdist(normalize(states), units).amin(1),
        "10 nearest neighbours": lambda states: (
            torch.cdist(normalize(states), units).sort().values[:, :10].mean(1)
        ),
        "Mahalanobis, shrinkage 0.1": partial(mahalanobis, reference, 0.1),
        "Mahalanobis, shrinkage 0.5": partial(mahalanobis, reference, 0.5),
        "The same, on unit states": lambda states: mahalanobis(units, 0.5, normalize(states)),
        "Distance from the mean": partial(mahalanobis, reference, 1.0),
    }


def mahalanobis(reference: Tensor, shrinkage: float, states: Tensor) -> Tensor:
    variances, directions = torch.linalg.eigh(reference.double().T.cov())
    shrunk = (1 - shrinkage) * variances + shrinkage * variances.mean()
    return (((states - reference.mean(0)).double() @ directions).square() / shrunk).sum(1)


def comparison(distances: Mapping[str, Distance], held_out: Tensor, states: Mapping[str, Tensor]) -> str:
    """`held_out` are the reference's own held-out states, which turn a distance into a novelty."""
    names, rows = [name for name in states if name != HELD_OUT], []
    for method, distance in distances.items():
        found = {name: distance(each[_CHOOSING]).flatten().numpy() for name, each in states.items()}
        high = np.quantile(distance(held_out).numpy(), 0.9)
        cells = [
            f"{auroc(found[name], found[HELD_OUT]):.3f}, {(found[name] > high).mean():.0%}" for name in names
        ]
        rows.append([method, f"{(found[HELD_OUT] > high).mean():.0%}", *cells])
    title = "Each method's AUROC and share over 0.9, on the first half"
    return table(title, ["Method", HELD_OUT, *names], rows)


def figures(novelties: Mapping[str, Values], tests: Mapping[str, Sequence[Example]]) -> str:
    lengths = {
        name: np.array([len(one.pair["response"]) for one in each])[_REPORTING]
        for name, each in tests.items()
    }
    usual, usual_lengths, rows = novelties[HELD_OUT][_REPORTING], lengths[HELD_OUT], []
    for name in tests:
        found = novelties[name][_REPORTING]
        rows.append([name, str(len(found)), f"{found.mean():.2f}", f"{(found > 0.9).mean():.0%}"])
        if name == HELD_OUT:
            rows[-1] += ["", "", ""]
            continue
        shorter, longer = (pick(lengths[name][:, None], usual_lengths) for pick in (np.minimum, np.maximum))
        by_length = auroc(lengths[name], usual_lengths)
        areas = auroc(found, usual), auroc(found, usual, longer <= _NEAR_LENGTH * shorter)
        rows[-1] += [f"{each:.3f}" for each in (*areas, max(by_length, 1 - by_length))]
    header = ["Responses", "Count", "Mean novelty", "Over 0.9", "AUROC", "At equal length", "Length alone"]
    return table("details.novelty, on the second half", header, rows)


def evenness(examples: Sequence[Example], states: Tensor) -> str:
    """Summarises random choices of prompts, and counts the pairs of all other prompts that are over 0.9."""
    prompts, rng, rows = sorted({each.group for each in examples}), random.Random(0), []
    for size in (each for each in _REFERENCE_SIZES if each < len(prompts)):
        shares = []
        for _ in range(_TRIALS):
            chosen = set(rng.sample(prompts, size))
            inside = [each.group in chosen for each in examples]
            mask = torch.tensor(inside)
            summary = ReferenceSplit.of([*compress(examples, inside)]).summarise(states[mask])
            shares.append((novelties_of(summary, states[~mask]) > 0.9).mean())
        found = np.mean(shares), *np.quantile(shares, [0.05, 0.95])
        rows.append([str(size), *(f"{each:.0%}" for each in found)])
    header = ["Reference prompts", "Mean", "5th percentile", "95th percentile"]
    return table(f"The share of usual pairs over 0.9, for {_TRIALS} references", header, rows)


def novelties_of(summary: StateSummary, states: Tensor) -> Values:
    return np.array([*map(summary.novelty, summary.landmarks.measure()(states).flatten().tolist())])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.novelty.detection", description=__doc__)
    add = parser.add_argument
    add("reference", type=Path, help="rows like the model's training data")
    add("others", nargs="*", type=Path, help="rows of other domains")
    add("--model", default="demo", help="a language model or a decoder classifier")
    add("--prompts", type=positive, default=160, help="the number of test prompts")
    add("--most-characters", type=positive, default=500, help="longer pairs are left out, to save time")
    add("--cache", type=Path, help="keeps the hidden states for a later or resumed run")
    arguments = parser.parse_args(argv)

    samples = make_samples(
        arguments.reference, arguments.others, arguments.prompts, arguments.most_characters
    )
    settings = parse_settings({"path": arguments.model})
    features = Features(open_base(settings), settings, arguments.cache)
    sets = [samples.reference, list(paris().values()), *samples.tests.values()]
    together = features.of([each for one in sets for each in one], settings.defaults, Progress())
    reference, about_paris, *tested = together.split([*map(len, sets)])
    split, states = ReferenceSplit.of(samples.reference), dict(zip(samples.tests, tested, strict=True))
    summary = split.summarise(reference)

    novelty = partial(novelties_of, summary)
    distances = methods(reference[[*split.summarised]], summary.landmarks)
    print(*split.notes(), comparison(distances, reference[[*split.held_out]], states), sep="\n\n", end="\n\n")
    print(figures({name: novelty(rows) for name, rows in states.items()}, samples.tests), end="\n\n")
    print(evenness(samples.reference, reference), end="\n\n")
    if short := [at for at in split.held_out if is_short(samples.reference[at])]:
        print(
            f"The reference's {len(short)} short held-out responses: {novelty(reference[short]).mean():.3f}"
        )
    for name, value in zip(paris(), novelty(about_paris), strict=True):
        print(f"The capital of France, {name}: {value:.3f}")


if __name__ == "__main__":
    main()
