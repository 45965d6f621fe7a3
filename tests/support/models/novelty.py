"""Reference rows for tiny models, and novelty as plain transformers and NumPy compute it."""

import json
import random

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from rewardserve.models.catalog import Catalog
from rewardserve.models.offline.calibrate import calibrate
from rewardserve.models.offline.data.examples import examples_of
from rewardserve.models.offline.novelty import ReferenceSplit
from tests.support.models.encoding import stock_ids

WORDS = ("the", "sky", "is", "blue", "yes", "no", "it", "not", "why", "what")


def rows(numbers):
    def sentence(*seed):
        return " ".join(random.Random(str(seed)).choices(WORDS, k=5))

    return [{"prompt": f"is {n} ok", "chosen": sentence(n, 0), "rejected": sentence(n, 1)} for n in numbers]


def examples(given):
    return [each for row in given for each in examples_of(row, "row")]


def pairs(given):
    return [each.pair for each in examples(given)]


def write_rows(file, given):
    file.write_text("\n".join(map(json.dumps, given)))
    return file


def calibrated(entry, file, given):
    """Writes the novelty file, and returns the entry with it."""
    calibrate(Catalog([entry]).settings(), examples(given), {}, novelty=file)
    return {**entry, "novelty": file}


def novelties(result):
    return [each["novelty"] for each in result.details]


def excess(reference, prompts, states):
    def from_reference(state):
        return np.linalg.norm((reference - state) / reference.std(0), axis=1)

    spacing = [
        np.sort(from_reference(state)[np.array(prompts) != prompt])[:10].mean()
        for state, prompt in zip(reference, prompts, strict=True)
    ]
    return np.array([(each - spacing)[each.argsort()[:10]].mean() for each in map(from_reference, states)])


def plain_novelties(folder, given, scored):
    """Counts the held-out pairs that are less unusual. Interpolation may differ by one step."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder).eval()

    @torch.no_grad()
    def state(pair):
        messages = [
            {"role": "user", "content": pair["prompt"]},
            {"role": "assistant", "content": pair["response"]},
        ]
        return model(torch.tensor([stock_ids(tokenizer, messages)])).last_hidden_state[0, -1]

    split = ReferenceSplit.of(examples(given))
    known, new = (np.array([state(pair).tolist() for pair in each]) for each in (pairs(given), scored))
    prompts = [pairs(given)[at]["prompt"] for at in split.summarised]
    held_out, found = (
        excess(known[[*split.summarised]], prompts, each) for each in (known[split.held_out], new)
    )
    return (held_out < found[:, None]).mean(1), 0.51 / len(held_out)
