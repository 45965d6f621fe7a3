"""Models whose weights an engine holds, with a function call in place of its socket."""

import asyncio
from dataclasses import replace

import pytest

from rewardserve.models import LoadError, RequestError, ScoringError
from rewardserve.models.engine.remote_backbone import EngineRequest, RemoteHead
from rewardserve.models.hosting import ModelHost
from rewardserve.models.kinds import parse_settings
from rewardserve.models.loading import adopt, build, build_kind, prepare
from rewardserve.models.remote import remote_kinds
from rewardserve.models.runtime.resources import Resources
from tests.support.models.catalogs import built
from tests.support.models.checkpoints import reference_scores, save_classifier
from tests.support.models.every_kind import entries, kinds_to_cover, save_checkpoints
from tests.support.models.questions import mock_endpoint
from tests.support.serve.engines import through_pickle

PROMPT = "why is the sky blue"
PAIRS = [(PROMPT, "it is"), (PROMPT, "banana")]
TOO_LONG = "word " * 100


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = save_classifier(tmp_path_factory.mktemp("model"))
    keys = {"max_length": 64, "deterministic": True, "transforms": [{"standardise": {"mean": 1, "std": 2}}]}
    # With a cache, one test's calls would change the tokens that the next one computes.
    return prepare(parse_settings({"name": "far", "path": folder, "prefix_cache_mb": 0, **keys}))


@pytest.fixture(scope="module")
def host(settings):
    kind = build_kind(settings, Resources())
    yield ModelHost([kind])
    kind.close()


@pytest.fixture(scope="module", params=[True, False], ids=["ids travel", "pairs travel"])
def remote(host, request):
    (kind,) = remote_kinds(host.inventory, through_pickle(host), Resources(), tokenize_here=request.param)
    return adopt(kind)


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


def test_an_ensemble_asks_all_its_members_before_it_waits_for_one(settings, host):
    async def score():
        asked, both_asked, resources = [], asyncio.Event(), Resources()

        async def meet(question):
            if len(resources.built) > 2:
                asked.append(question)
                if len(asked) == 2:
                    both_asked.set()
                await asyncio.wait_for(both_asked.wait(), 20)
            return await through_pickle(host)(question)

        for name in ("a", "b"):
            renamed = replace(host.inventory.models[0], settings=replace(settings, name=name))
            inventory = replace(host.inventory, models=[renamed])
            adopt(*remote_kinds(inventory, meet, resources, tokenize_here=True))
        both = parse_settings({"name": "both", "kind": "ensemble", "members": ["a", "b"]})
        return await build(both, resources).ascore(PAIRS)

    expected = [(score - 1) / 2 for score in reference_scores(settings.path, PAIRS)]
    assert asyncio.run(score()).scores == pytest.approx(expected, abs=1e-4)


def test_a_front_end_that_would_write_other_ids_refuses_to_start(host):
    (model,) = host.inventory.models
    other = replace(model, identity={**model.identity, "text": {**model.identity["text"], "version": 0}})
    with pytest.raises(LoadError, match="cannot load far: this front end and the engine differ"):
        remote_kinds(replace(host.inventory, models=[other]), None, Resources(), tokenize_here=True)


def test_every_kind_scores_the_same_from_a_front_end_that_holds_no_weights(tmp_path, monkeypatch):
    def no_weights(*arguments, **options):
        raise AssertionError("the front end loaded weights, or asked for a device")

    with (
        mock_endpoint(monkeypatch) as endpoint,
        built(*entries(save_checkpoints(tmp_path), endpoint)) as local,
    ):
        kinds = {name: model.resources.built[name].kind for name, model in local.items()}
        assert {kind.name for kind in kinds.values()} == kinds_to_cover()
        host = ModelHost([kind for kind in kinds.values() if kind.settings.path])
        resources, sent = Resources(), []

        async def send(request):
            sent.append(type(request))
            return await through_pickle(host)(request)

        with monkeypatch.context() as patch:
            patch.setattr("rewardserve.models.runtime.resources.LocalBackbone", no_weights)
            patch.setattr("torch.cuda.device_count", no_weights)
            hosted = remote_kinds(host.inventory, send, resources, tokenize_here=True)
        assert {type(head) for kind in hosted for _, head in kind.heads} == {RemoteHead}
        remote = {kind.settings.name: adopt(kind) for kind in hosted}
        for name in ("rule", "endpoint judge", "ensemble", "hybrid", "kl"):
            remote[name] = build(kinds[name].settings, resources)

        candidates = [{"response": text, "logprob": -1.0} for text in ("it is", "no idea", "~")]
        for name, model in local.items():
            sent.clear()
            ours, theirs = (each.rerank("why", candidates, on_error=None) for each in (model, remote[name]))
            assert remote[name].describe() == model.describe()
            assert [each.index for each in theirs.results] == [each.index for each in ours.results], name
            expected = [each.score for each in ours.results]
            assert [each.score for each in theirs.results] == pytest.approx(expected, abs=1e-4), name
            assert (EngineRequest in sent) == (kinds[name].name not in ("judge", "critique", "rule")), name
        for model in remote.values():
            model.close()
