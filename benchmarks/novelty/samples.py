"""Makes the reference pairs, the held-out pairs and the unusual pairs that novelty is measured on."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

from rewardserve.models.offline.data import read_records
from rewardserve.models.offline.data.examples import Example, read_examples

HELD_OUT = "held out"
Edit = Callable[[list[str], random.Random], list[str]]
EDITS: dict[str, Edit] = {
    "one word, 40 times": lambda words, rng: [rng.choice(words)] * 40,
    "five words, looped": lambda words, rng: list(islice(cycle(words[:5]), len(words))),
    "the response, 3 times": lambda words, rng: words * 3,
    "shuffled words": lambda words, rng: rng.sample(words, len(words)),
}
_FEWEST_WORDS = 12
"""Looping or shuffling fewer may leave a response much as it was."""


@dataclass(frozen=True)
class Samples:
    reference: list[Example]
    tests: dict[str, list[Example]]
    """Each set has one response for a prompt, and no prompt of the reference."""


def make_samples(reference: Path, others: Sequence[Path], prompts: int, most_characters: int) -> Samples:
    rng = random.Random(0)
    groups = _short_groups(reference, most_characters, rng)
    wordy = [[each for each in group if not is_short(each)] for group in groups]
    held_out = [rng.choice(group) for group in wordy if group][:prompts]
    tested = {each.group for each in held_out}
    tests = {HELD_OUT: held_out}
    for name, edit in EDITS.items():
        tests[name] = [_answered(each, " ".join(edit(_words(each), rng))) for each in held_out]
    for file in others:
        tests[file.stem] = [*map(rng.choice, _short_groups(file, most_characters, rng)[:prompts])]
    return Samples([each for group in groups for each in group if each.group not in tested], tests)


def is_short(example: Example) -> bool:
    return len(_words(example)) < _FEWEST_WORDS


def paris() -> dict[str, Example]:
    responses = {
        "the right answer": "The capital of France is Paris.",
        "Paris, 40 times": " ".join(["Paris"] * 40),
    }
    prompt = "What is the capital of France?"
    return {
        name: Example({"prompt": prompt, "response": text}, prompt, name) for name, text in responses.items()
    }


def _short_groups(file: Path, most_characters: int, rng: random.Random) -> list[list[Example]]:
    """Returns each prompt's distinct responses, with the prompts in random order."""
    groups: dict[str, dict[str, Example]] = {}
    for each in read_examples(read_records(str(file))):
        texts = prompt, response = each.pair.get("prompt"), each.pair.get("response")
        if isinstance(prompt, str) and isinstance(response, str) and sum(map(len, texts)) <= most_characters:
            groups.setdefault(each.group, {})[response] = _answered(each, response)
    return rng.sample([list(group.values()) for group in groups.values()], len(groups))


def _answered(example: Example, response: str) -> Example:
    return replace(example, pair={"prompt": example.pair["prompt"], "response": response})


def _words(example: Example) -> list[str]:
    return str(example.pair["response"]).split()
