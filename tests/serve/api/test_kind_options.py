"""What a kind declares that it can do, take and read, as a caller meets it."""

from dataclasses import dataclass

import pytest

from rewardserve.models import LoadError, load
from rewardserve.models.kinds.multi_objective import MultiObjectiveOptions
from rewardserve.models.kinds.scalar import Scalar, ScalarOptions
from tests.support.models.catalogs import built
from tests.support.serve.server import app_client, metric

PAIR = {"prompt": "what is 2 + 2", "response": "4"}


def refusal(reply):
    assert reply.status_code == 422
    return reply.json()["error"]["message"]


def test_what_a_kind_cannot_do_is_refused_with_what_it_can(model, monkeypatch):
    monkeypatch.setattr(Scalar, "can", ("rerank", "compare"))
    assert "cannot score; it can rerank and compare" in refusal(app_client(model).post("/score", json=PAIR))


def test_an_option_that_the_kind_does_not_take_is_refused(http, other_folder):
    assert "does not take the option aggregate" in refusal(http.post("/score?aggregate=min", json=PAIR))
    with pytest.raises(LoadError, match=r"defaults: .* does not take the option profile"):
        load(other_folder, defaults={"profile": "mine"})


def test_kind_options_come_from_the_url_or_the_body(http, model, monkeypatch):
    seen = []

    @dataclass(frozen=True)
    class Recorded(MultiObjectiveOptions, ScalarOptions):
        def validate(self):
            seen.append(self)

    monkeypatch.setattr(Scalar, "OwnOptions", Recorded)
    monkeypatch.setattr(model._kind, "takes_options", Recorded.names())
    http.post("/score", params={"weights": '{"a": 1}', "per_token": "false"}, json=PAIR).raise_for_status()
    http.post("/score", json={**PAIR, "weights": {"b": -0.5}}).raise_for_status()
    assert [(each.weights, each.per_token) for each in seen] == [({"a": 1}, False), ({"b": -0.5}, None)]
    for bad in ({"weights": "a=1"}, {"weights": '{"a": NaN}'}, {"per_token": "yes"}):
        assert next(iter(bad)) in refusal(http.post("/score", params=bad, json=PAIR))


def test_steps_stand_in_for_a_response(http):
    pairs = [{"prompt": "a", "steps": ["b", "c"]}, {"prompt": "a", "response": "b\n\nc"}]
    first, second = http.post("/render", json={"pairs": pairs}).json()["inputs"]
    assert first == second
    assert "has prompt and response and steps" in refusal(http.post("/score", json={**PAIR, "steps": ["4"]}))
    assert "at least one step" in refusal(http.post("/score", json={"prompt": "a", "steps": []}))
    assert "true or false" in refusal(http.post("/score", json={**PAIR, "finished": "no"}))


def test_an_unread_principle_earns_a_warning(http):
    shared = {"prompt": "a", "principle": "be brief"}
    details = [
        *http.post("/score", json={**shared, "response": "b"}).json()["details"],
        *http.post("/rerank", json={**shared, "responses": ["b"]}).json()["results"],
        *http.post("/compare", json={**shared, "a": "b", "b": "c"}).json()["details"],
    ]
    warning = "the scalar model tiny does not read principle, so it had no effect"
    assert [each["warnings"] for each in details] == [[warning]] * 4


def test_a_shared_backbones_work_is_counted_once(other_folder):
    with built({"name": "a", "path": other_folder}, {"name": "b", "path": other_folder}) as models:
        http = app_client(*models.values())
        before = metric(http.get("/metrics").text, "computed_tokens_total")
        usage = http.post("/score?model=b", json=PAIR).json()["usage"]
        assert metric(http.get("/metrics").text, "computed_tokens_total") - before == usage["computed_tokens"]
