"""Trajectories and token ids, for every kind: each gives the right score or says why it cannot."""

import pytest

from rewardserve.models import RequestError
from tests.support.models.catalogs import built
from tests.support.models.encoding import chat, turn
from tests.support.models.every_kind import MAX_LENGTH, MODELS, entries, save_checkpoints
from tests.support.models.questions import mock_endpoint

ONLY_COMPARE = {"pairwise", "listwise", "preference judge"}
TAKE_IDS = {
    "scalar",
    "value",
    "multi-objective",
    "conditional",
    "head-ensemble",
    "vision-language",
    "ensemble",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = save_checkpoints(tmp_path_factory.mktemp("kinds"))
    with (
        pytest.MonkeyPatch.context() as patch,
        mock_endpoint(patch) as endpoint,
        built(*entries(folders, endpoint)) as found,
    ):
        yield found


def rank(model, prompt, **options):
    ranking = model.rerank(prompt, ["yes", "no"], shared={"logprob": -1}, **options)
    return sorted(ranking.results, key=lambda each: each.index)


@pytest.mark.parametrize("name", [name for name, entry in MODELS.items() if "path" in entry])
def test_the_middle_is_cut_as_a_caller_could_have_cut_it(models, name):
    whole = [*chat("why", "x" * MAX_LENGTH), turn("tool", "ok")]
    cut = rank(models[name], whole, truncation="middle")
    by_hand = rank(models[name], "why\n\n[... 1 step cut ...]")
    assert [each.score for each in cut] == pytest.approx([each.score for each in by_hand], abs=1e-4)
    assert all(each.details["truncated_tokens"] for each in cut)


@pytest.mark.parametrize("name", MODELS)
def test_turn_scores_are_those_of_the_prefixes_or_are_refused_by_name(models, name):
    model, prompt = models[name], chat("why", "no", "why")
    if name in {"kl", *ONLY_COMPARE} or model.describe().get("scores_groups"):
        with pytest.raises(RequestError, match=f"model {name} does not take the option per_turn"):
            rank(model, prompt, per_turn=True)
        return
    expected = model.score([("why", "no"), (prompt, "yes")]).scores
    assert rank(model, prompt, per_turn=True)[0].details["turn_scores"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ONLY_COMPARE])
def test_ids_score_as_their_pair_or_are_refused(models, name):
    model = models[name]
    shown = models[name if name in TAKE_IDS - {"ensemble"} else "scalar"].render([("why", "yes")]).inputs[0]
    result = model.score([{"token_ids": shown.token_ids, "logprob": -1}, ("why", "yes")], on_error=None)
    if name in TAKE_IDS:
        assert result.scores[0] == pytest.approx(result.scores[1], abs=1e-4)
    else:
        assert "cannot take token_ids" in result.details[0]["error"]["message"]
