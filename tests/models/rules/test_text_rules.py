"""Exact match, regular expressions, length and JSON schemas."""

import json
import socket

import pytest

from rewardserve.models import LoadError
from rewardserve.models.rules import base
from rewardserve.models.rules.json_schema import JsonSchemaRule
from rewardserve.models.rules.maths import MathRule
from tests.support.models.rules import checked, pair, refusal, rule_model

PERSON = {
    "type": "object",
    "properties": {"age": {"$ref": "#/$defs/count"}},
    "required": ["age"],
    "$defs": {"count": {"type": "integer", "minimum": 0}},
}


def scores(model, responses, reference=None):
    return model.score([pair(response, reference) for response in responses]).scores


def test_exact_match():
    with rule_model("exact") as model:
        assert scores(model, [" Paris\n", "paris", "It is Paris", ""], "Paris") == [1, 0, 0, 0]
        assert scores(model, ["4", "four", "5"], [4, "four"]) == [1, 1, 0]
        assert refusal(model, "4").code == "missing_reference"
        for reference in ("", [], {"a": 1}, [None]):
            assert refusal(model, "", reference).code == "invalid_reference"
    with rule_model("exact", read="final_answer", ignore_case=True) as model:
        responses = ["The answer is APOLLO 11.", r"Apollo 11? No: \boxed{Gemini}", "apollo 11"]
        assert scores(model, responses, "Apollo 11") == [1, 0, 1]


def test_a_pattern_from_the_reference_or_the_settings():
    with rule_model("regex") as model:
        assert scores(model, ["in 1969.", "long ago"], r"\d{4}") == [1, 0]
        assert refusal(model, "a").code == "missing_reference"
        assert refusal(model, "a", "(").code == "invalid_reference"
    with rule_model("regex", pattern=r"\d{4}", match="full") as model:
        assert scores(model, ["in 1969.", "1969"], "in") == [0, 1]


def test_length_counts_tool_calls():
    response = [{"role": "assistant", "content": "ok", "tool_calls": [{"name": "f", "arguments": {}}]}]
    length = len('ok{"name": "f", "arguments": {}}')
    with rule_model("length") as model:
        assert [scores(model, [response], most) for most in (length - 1, length)] == [[0], [1]]


def test_length_bounds_are_inclusive():
    with rule_model("length", at_least=2, at_most=3, unit="words") as model:
        assert scores(model, ["a", "a b", "a  b\nc", "a b c d"]) == [0, 1, 1, 0]
    with rule_model("length") as model:
        assert scores(model, ["", "é", "ab"], 1) == [0, 1, 0]
        assert scores(model, ["a", "ab"], {"at_least": 2}) == [0, 1]
        assert refusal(model, "a").code == "missing_reference"
        for reference in ("3", -1, {}, {"max": 3}, {"at_least": 3, "at_most": 2}):
            assert refusal(model, "a", reference).code == "invalid_reference"


@pytest.fixture(scope="module")
def schemas():
    with rule_model("json_schema", workers=1) as model:
        yield model


@pytest.mark.parametrize(
    ("response", "outcome"),
    [
        ('{"age": 3}', "passed"),
        ('{"age": -3}', "wrong"),
        ("[]", "wrong"),
        ('{"age": 3', "unreadable"),
        ('{"age": 3, "x": NaN}', "unreadable"),
        ('```json\n{"age": 3}\n```', "unreadable"),
        pytest.param("[" * 20000, "unreadable", id="deep"),
    ],
)
def test_json_against_a_schema(schemas, response, outcome):
    for reference in (PERSON, json.dumps(PERSON)):
        assert checked(schemas, response, reference)["outcome"] == outcome


def test_a_schema_in_the_settings():
    with rule_model("json_schema", schema=PERSON, allow_fence=True) as model:
        assert scores(model, ['Here:\n```json\n{"age": 3}\n```', '{"age": 3}', "{}"]) == [1, 1, 0]
    with pytest.raises(LoadError, match="schema cannot be used"):
        rule_model("json_schema", schema={"type": "thing"})


@pytest.mark.parametrize("reference", [{"type": "thing"}, "{", 3, {"$ref": "#/absent"}, {"$ref": "#"}])
def test_a_bad_schema_is_an_error_whatever_the_response(schemas, reference):
    assert refusal(schemas, "not JSON", reference).code == "invalid_reference"


def test_a_reference_to_another_document_is_refused_unfetched(schemas, tmp_path):
    (file := tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for address in (f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json", file.as_uri()):
            error = refusal(schemas, '{"a": 1}', {"properties": {"a": {"$ref": address}}})
            assert "nothing is fetched" in error.message
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(("rule", "extra"), [(MathRule, "math"), (JsonSchemaRule, "schema")])
def test_a_missing_library_names_its_extra(monkeypatch, rule, extra):
    def absent(name):
        raise base.PackageNotFoundError(name)

    monkeypatch.setattr(base, "version", absent)
    with pytest.raises(LoadError, match=rf"rewardserve\[{extra}\]"):
        rule().start()
