"""Times one model with and without novelty, and counts the operations that novelty adds to a large one.

The two share their weights and take turns. The difference is smaller than the noise of most machines, so the
added work is also timed by itself.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from benchmarks.arguments import positive
from rewardserve.models.checkpoints.novelty.file import NoveltyFile
from rewardserve.models.kinds import kind_named, parse_settings
from rewardserve.models.kinds.base.backbone_kind import family_of
from rewardserve.models.kinds.base.score_head import NoveltyReader, score_head_kind
from rewardserve.models.loading import build, prepare
from rewardserve.models.offline.novelty import MOST_LANDMARKS, ReferenceSplit
from rewardserve.models.runtime.resources import Resources

_WORDS = ("the", "sky", "is", "blue", "since", "light", "of", "short", "waves", "turns", "in", "air")
_LARGE_WIDTH, _LARGE_WEIGHTS = 4096, 7e9
"""Llama 3.1 8B, without its embeddings."""


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def read_alone(
    reader: NoveltyReader, distances: Callable[[torch.Tensor], torch.Tensor], states: torch.Tensor
) -> None:
    for row in distances(states).cpu().numpy():
        reader.details(row)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.novelty.cost", description=__doc__)
    parser.add_argument("--model", default="demo")
    parser.add_argument("--pairs", type=positive, default=8, help="in each call")
    parser.add_argument("--words", type=positive, default=20, help="in each response")
    parser.add_argument("--rounds", type=positive, default=30)
    arguments = parser.parse_args(argv)

    keys = {"path": arguments.model, "prefix_cache_mb": 0}
    settings, resources, rng = prepare(parse_settings(keys)), Resources(), random.Random(0)
    width = family_of(settings).config.get_text_config().hidden_size
    # The cost depends on the summary's shape, and not on its values.
    split = ReferenceSplit({at: at for at in range(MOST_LANDMARKS)}, range(MOST_LANDMARKS, 2000), 2000)
    summary = split.summarise(torch.randn(2000, width))
    with tempfile.TemporaryDirectory() as scratch:
        origin = score_head_kind(kind_named(str(settings.kind))).origin(settings)
        NoveltyFile(summary, origin).write(file := Path(scratch, "novelty"))
        watched = build(parse_settings({**keys, "name": "watched", "novelty": file}), resources)
    with watched, build(settings, resources) as plain:
        device = torch.device(plain.describe()["engine"]["device"])
        reader, states = NoveltyReader(summary), torch.randn(arguments.pairs, width, device=device)
        alone = partial(read_alone, reader, reader.load(device), states)
        ratios, shares = [], []
        for _ in range(1 + arguments.rounds):
            pairs = [
                ("Why?", " ".join(rng.choices(_WORDS, k=arguments.words))) for _ in range(arguments.pairs)
            ]
            times = {model: seconds(partial(model.score, pairs)) for model in rng.sample([plain, watched], 2)}
            ratios.append(times[watched] / times[plain] - 1)
            shares.append(seconds(alone) / times[plain])
    print(f"With novelty, a call takes {statistics.median(ratios[1:]):+.2%}, in the median round")
    print(f"The added work alone takes {statistics.median(shares[1:]):.3%} of a call")
    added = 2 * _LARGE_WIDTH * MOST_LANDMARKS
    print(f"At a width of {_LARGE_WIDTH:,}, it is {added / 1e6:.1f} MFLOP a score,", end=" ")
    print(f"or {added / (2 * _LARGE_WEIGHTS):.2%} of what an 8B model spends on one token")


if __name__ == "__main__":
    main()
