"""Placed models, with a function call in place of Ray."""

import asyncio
from dataclasses import replace
from functools import partial

import pytest

from rewardserve.models import RequestError, ScoringError
from rewardserve.models.loading import adopt, build, build_kind, prepare
from rewardserve.models.remote import RemoteKind, answer
from rewardserve.models.resources import Resources
from rewardserve.models.settings import ModelSettings
from tests.support.checkpoints import reference_scores, save_classifier

PROMPT = "why is the sky blue"
PAIRS = [(PROMPT, "it is"), (PROMPT, "banana")]
TOO_LONG = "word " * 100


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = save_classifier(tmp_path_factory.mktemp("model"))
    keys = {"max_length": 64, "deterministic": True, "transforms": [{"standardise": {"mean": 1, "std": 2}}]}
    return prepare(ModelSettings.parse({"name": "far", "path": folder, **keys}))


@pytest.fixture(scope="module")
def send(settings):
    kind = build_kind(settings, Resources())
    yield partial(answer, kind)
    kind.close()


@pytest.fixture(scope="module")
def remote(settings, send):
    return adopt(asyncio.run(RemoteKind.connect(settings, Resources(), send)))


def test_it_answers_every_call_as_a_local_model_does(settings, remote):
    pairs = [*PAIRS, (PROMPT, TOO_LONG), (PROMPT, None), {"prompt": "a", "response": "b", "context": "c"}]
    calls = [
        lambda model: model.score(pairs, on_error=None),
        lambda model: model.score(pairs[:3], truncation="response_end"),
        lambda model: model.rerank(PROMPT, [TOO_LONG, "4", "5"], on_error=0, vote="count"),
        lambda model: model.compare(PROMPT, "it is", "banana"),
        lambda model: model.render(pairs, on_error=None),
    ]
    with build(settings) as local:
        assert remote.describe() == local.describe()
        for call in calls:
            assert replace(call(remote), timing=None) == replace(call(local), timing=None)


def test_errors_cross_over_whole(remote):
    with pytest.raises(ScoringError, match="item 1: the input has"):
        remote.score([PAIRS[0], (PROMPT, TOO_LONG)])
    with pytest.raises(ScoringError, match="item 1: the input has"):
        remote.compare(PROMPT, "it is", TOO_LONG)
    with pytest.raises(RequestError, match="the scalar model far does not take"):
        remote.score(PAIRS, profile="mine")


def test_an_ensemble_asks_all_its_members_before_it_waits_for_one(settings, send):
    async def score():
        asked, both_asked, resources = [], asyncio.Event(), Resources()

        async def meet(question):
            if len(resources.built) > 2:
                asked.append(question)
                if len(asked) == 2:
                    both_asked.set()
                await asyncio.wait_for(both_asked.wait(), 20)
            return await send(question)

        for name in ("a", "b"):
            adopt(await RemoteKind.connect(replace(settings, name=name), resources, meet))
        both = ModelSettings.parse({"name": "both", "kind": "ensemble", "members": ["a", "b"]})
        return await build(both, resources).ascore(PAIRS)

    expected = [(score - 1) / 2 for score in reference_scores(settings.path, PAIRS)]
    assert asyncio.run(score()).scores == pytest.approx(expected, abs=1e-4)
