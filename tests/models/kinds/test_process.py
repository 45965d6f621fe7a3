import asyncio
import math
from statistics import mean
from types import SimpleNamespace

import numpy as np
import pytest

from rewardserve.models import LoadError, RequestError, ScoringError, load
from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.core.errors import ModelFault
from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.kinds.base.shared_steps import Branch, SharedSteps
from tests.support.models.checkpoints import edit_weights
from tests.support.models.encoding import chat
from tests.support.models.process_models import save_trl_prm, trl_logits, trl_scores
from tests.support.serve.server import app_client

QUESTION = "why is the sky blue"
STEPS = ["it is", "a word", "yes and no", "so 5"]
PAIR = {"prompt": QUESTION, "steps": STEPS}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_trl_prm(tmp_path_factory.mktemp("process"))


@pytest.fixture(scope="module")
def model(folder):
    with load(folder, max_batch_tokens=128) as model:
        yield model


@pytest.mark.parametrize(
    ("aggregate", "combine"),
    [(None, min), ("min", min), ("product", math.prod), ("mean", mean), ("last", lambda scores: scores[-1])],
)
def test_the_score_is_an_aggregate_of_the_steps(folder, model, aggregate, combine):
    expected = combine(trl_scores(folder, QUESTION, STEPS))
    assert model.score([PAIR], aggregate=aggregate).scores == pytest.approx([expected], rel=1e-4)


def test_settings_choose_the_separator_aggregate_and_threshold(folder):
    expected = trl_scores(folder, QUESTION, STEPS, " | ")
    threshold = mean(sorted(expected)[:2])
    with load(folder, separator=" | ", aggregate="mean", threshold=threshold) as model:
        result = model.score([(QUESTION, " | ".join(STEPS))])
    assert result.scores == pytest.approx([mean(expected)], abs=1e-4)
    assert result.details[0]["first_faulty_step"] == np.argmin(expected)
    with load(folder, separator=" | ", threshold=min(expected) - 0.01) as model:
        assert model.score([PAIR]).details[0]["first_faulty_step"] is None


def test_offsets_locate_the_steps_in_the_response(folder, model):
    response = "\né 日本\n\n \nso 5\n"
    split, given = model.score([(QUESTION, response), {"prompt": QUESTION, "steps": ["a", "", "bc"]}]).details
    assert [response[start:end] for start, end in split["step_offsets"]] == ["é 日本", "so 5"]
    assert split["step_scores"] == pytest.approx(trl_scores(folder, QUESTION, ["é 日本", "so 5"]), abs=1e-4)
    assert given["step_offsets"] == [[0, 1], [3, 3], [5, 7]]
    assert given["step_scores"] == pytest.approx(trl_scores(folder, QUESTION, ["a", "", "bc"]), abs=1e-4)


def test_an_empty_response_is_one_empty_step(folder, model):
    assert model.score([(QUESTION, "")]).scores == pytest.approx(trl_scores(folder, QUESTION, [""]), abs=1e-4)


def test_stripped_reasoning_is_not_a_step(folder, model):
    details = model.score([(QUESTION, "<think>a\nb</think>ok")], reasoning="strip").details[0]
    assert details["step_scores"] == pytest.approx(trl_scores(folder, QUESTION, ["ok"]), abs=1e-4)
    assert "as reasoning=strip left it" in details["warnings"][0]


def test_saturated_probabilities_still_rank(tmp_path):
    folder = edit_weights(save_trl_prm(tmp_path), lambda tensors: tensors["score.bias"][1].add_(800))
    candidates = [[first, second] for first in STEPS[:3] for second in STEPS[1:]]
    doubts = [(800 - trl_logits(folder, QUESTION, steps).double().diff()).exp() for steps in candidates]
    # This near to 1, a product or a mean falls short of it in proportion to the sum of the steps' doubts.
    shortfalls = {"min": max, "last": lambda each: each[-1], "product": sum, "mean": sum}
    with load(folder) as model:
        for aggregate, shortfall in shortfalls.items():
            ranking = model.rerank(QUESTION, [{"steps": steps} for steps in candidates], aggregate=aggregate)
            assert {each.score for each in ranking.results} == {1.0}
            in_order = [float(shortfall(doubts[each.index])) for each in ranking.results]
            assert in_order == pytest.approx(sorted(in_order), rel=1e-3)
            assert in_order[-1] > 1.1 * in_order[0]


def test_16_branches_compute_their_shared_steps_once_and_later_calls_only_what_is_new(folder, model):
    question, stem = "a tree of steps", [f"{number} shared step of the search" for number in range(3)]
    branches = [[*stem, f"{letter} goes on this way"] for letter in "ABCDEFGHIJKLMNOP"]
    deeper = [[*steps, "and then it ends"] for steps in branches]

    def pairs(tree):
        return [{"prompt": question, "steps": steps} for steps in tree]

    def prefixes(tree):
        inputs = model.render(pairs(tree)).inputs
        return {tuple(one.token_ids[: end + 1]) for one in inputs for end in range(len(one.token_ids))}

    first, second = model.score(pairs(branches)), model.score(pairs(deeper))
    assert len(prefixes(branches)) > 2 * 128, "the first call should take several passes"
    # Earlier tests leave the first token or two in the cache.
    assert len(prefixes(branches)) - 2 <= first.usage.computed_tokens <= len(prefixes(branches))
    assert second.usage.computed_tokens == len(prefixes(deeper) - prefixes(branches))
    for steps, details in zip(branches + deeper, first.details + second.details, strict=True):
        assert details["step_scores"] == pytest.approx(trl_scores(folder, question, steps), abs=1e-4)


def test_deterministic_step_scores_are_the_same_bits_from_the_cache(folder):
    with load(folder, deterministic=True) as model:
        first, again = model.score([PAIR]), model.score([PAIR])
    assert again.details[0]["step_scores"] == first.details[0]["step_scores"]
    assert again.details[0]["step_scores"] == pytest.approx(trl_scores(folder, QUESTION, STEPS), abs=1e-4)


def test_nothing_is_carried_between_calls_when_the_cache_is_off(folder):
    with load(folder, prefix_cache_mb=0) as model:
        model.score([PAIR])
        again = model.score([PAIR])
    assert again.usage.computed_tokens == again.usage.tokens
    assert again.details[0]["step_scores"] == pytest.approx(trl_scores(folder, QUESTION, STEPS), abs=1e-4)


def test_a_branch_that_fails_does_not_take_its_siblings_with_it():
    fault = ModelFault("non_finite", "token 2 overflows")

    async def read(backbone, reads):
        return [fault if 2 in one.token_ids else one.token_ids[one.positions, None] / 2 for one in reads]

    backbone = SimpleNamespace(info=SimpleNamespace(path="fused", deterministic=False))
    branches = [Branch(EngineInput([0, 1, last], [1, 2])) for last in (3, 2, 4)]
    reading = SharedSteps(backbone, EngineSettings()).read(branches, SimpleNamespace(run=read))
    assert asyncio.run(reading) == [[0.5, 1.5], fault, [0.5, 2.0]]


@pytest.mark.parametrize(
    ("pair", "options", "message"),
    [
        ({"text": "a\nb"}, {}, "templated text has no steps"),
        ((QUESTION, chat("a", "b", "c", "d")[1:]), {}, "must be one message"),
        ((chat("a", "b", "c"), "d"), {}, "its prompt is one text"),
        ({"prompt": QUESTION, "steps": ["<think>a", "</think>b"]}, {"reasoning": "strip"}, "would cut"),
        ((QUESTION, "a\n" * 1500), {"truncation": "response_end"}, "steps are never cut off"),
        ((QUESTION, "a\n" * 50_000), {}, "50000 steps cannot fit"),
    ],
)
def test_what_cannot_be_scored_by_step_is_refused(model, pair, options, message):
    with pytest.raises(ScoringError, match=message):
        model.score([pair], **options)


def test_an_unknown_aggregate_is_refused(model):
    with pytest.raises(RequestError, match="one of min, product, mean, last, not 'max'"):
        model.score([PAIR], aggregate="max")


@pytest.mark.parametrize("setting", [{"aggregate": ["min"]}, {"threshold": 1}, {"separator": ""}])
def test_a_bad_setting_is_named(folder, setting):
    with pytest.raises(LoadError, match=f"{next(iter(setting))} must be"):
        load(folder, **setting)


def test_steps_and_their_details_pass_over_http(folder, model):
    expected = trl_scores(folder, QUESTION, STEPS)
    reply = app_client(model).post("/score?aggregate=product", json=PAIR).json()
    assert reply["scores"] == pytest.approx([math.prod(expected)], rel=1e-4)
    assert reply["details"][0]["step_scores"] == pytest.approx(expected, abs=1e-4)
    assert {"step_offsets", "first_faulty_step"} <= reply["details"][0].keys()
