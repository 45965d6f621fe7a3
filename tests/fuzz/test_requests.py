"""Request bodies and pairs."""

import json
from unittest.mock import patch

import pytest
from hypothesis import strategies as st

from rewardserve.clients import schemas
from rewardserve.models.core.errors import ItemError
from rewardserve.models.core.pairs import Pair
from rewardserve.serve.api import json_io, json_structure
from rewardserve.serve.config.limits import Limits
from rewardserve.serve.errors import ServiceError, as_http_error
from rewardserve.serve.service import token_estimate
from tests.support.serve.fuzzing import damaged, fuzz, json_values, spliced

AWKWARD = spliced('"', "\\", "[", "]", "{", "}", ",", "\\\\", '\\"', most=5)
DOCUMENTS = json_values(AWKWARD)
TEXT = st.sampled_from(["", "a", "\0", "\ud800", "é", '{"a": 1}', '{"a": "\\udc00"}', '{"a": 1, "a": 2}'])
JUNK = json_values(TEXT, st.sampled_from(["type", "text", "role", "content", "url", "name", "\ud800"]))


def mostly(valid):
    return st.integers(0, 9).flatmap(lambda roll: valid if roll < 9 else JUNK)


def some_of(required, **optional):
    wrap = lambda fields: {name: mostly(each) for name, each in fields.items()}  # noqa: E731
    return st.fixed_dictionaries(wrap(required), optional=wrap(optional))


FUNCTION = some_of({"name": TEXT}, arguments=TEXT | JUNK)
URL = st.sampled_from(["data:image/png;base64,AAAA", "data:image/png;base64,\ud800", "data:", "a"])
PART = some_of({"type": st.just("text"), "text": TEXT}) | some_of(
    {"type": st.just("image_url"), "image_url": some_of({"url": URL}, detail=TEXT)}
)
CONTENT = TEXT | st.lists(PART, max_size=2)
USER = some_of({"role": st.sampled_from(["user", "system", "tool"]), "content": CONTENT}, name=TEXT)
ASSISTANT = some_of(
    {"role": st.just("assistant"), "content": CONTENT},
    reasoning=TEXT,
    tool_calls=st.lists(FUNCTION | some_of({"function": FUNCTION}, id=TEXT), max_size=2),
)
EXTRAS = {"reference": JUNK, "tools": st.lists(FUNCTION, max_size=1), "group": TEXT, "logprob": st.floats()}
PAIRS = st.one_of(
    some_of({"prompt": TEXT | st.lists(USER, max_size=2), "response": TEXT | st.tuples(ASSISTANT)}, **EXTRAS),
    some_of({"messages": st.tuples(USER, ASSISTANT).map(list)}, principle=TEXT),
    some_of({"prompt": TEXT, "steps": st.lists(TEXT, max_size=3)}, text=TEXT),
    JUNK,
)


def depth_of(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


def values_in(value):
    if not isinstance(value, list | dict):
        return 1
    return 1 + max(1, sum(map(values_in, value.values() if isinstance(value, dict) else value)))


def outcome(parse, *arguments):
    try:
        return parse(*arguments)
    except ServiceError as error:
        return as_http_error(error)


@fuzz(document=DOCUMENTS, block=st.integers(1, 9), depth=st.integers(1, 3), values=st.integers(1, 9))
def test_a_body_is_refused_exactly_when_it_is_too_deep_or_too_full(document, block, depth, values):
    limits = Limits(max_json_depth=depth, max_json_values=values)
    with patch.object(json_structure, "BLOCK_BYTES", block):
        found = outcome(json_io.parse_json, json.dumps(document).encode(), limits)
    if depth_of(document) > depth or values_in(document) > values:
        assert found.status == 413
    else:
        assert found == document


@fuzz(content=damaged(DOCUMENTS.map(lambda document: json.dumps(document).encode())))
def test_a_damaged_body_is_read_as_json_reads_it_or_is_a_400(content):
    found = outcome(json_io.parse_json, content, Limits())
    try:
        expected = json.loads(content.decode("utf-8-sig", "surrogatepass"))
        json.dumps(expected, allow_nan=False)
    except ValueError:
        assert found.status == 400
    else:
        assert found == expected


@pytest.mark.parametrize("schema", [schemas.ScoreRequest, schemas.RerankRequest, schemas.CompareRequest])
@fuzz(data=st.data())
def test_any_fields_and_query_give_a_request_or_a_422(schema, data):
    names = st.sampled_from([*schema.model_fields, "other", "\ud800"])
    options = st.sampled_from([*schemas.RequestOptions.model_fields])
    values = st.sampled_from(["null", "nan", "1e999", "1", "9" * 5000, "[" * 2000, '{"a": NaN}', "true", ""])
    document = data.draw(st.dictionaries(names, JUNK, max_size=3))
    found = outcome(
        lambda query: json_io.validate(schema, json_io._with_options(document, query)),
        data.draw(st.dictionaries(options, values, max_size=2)),
    )
    if not isinstance(found, schema):
        assert found.status == 422
        assert json.loads(json_io.json_response(found.body()).body)["error"]["message"]


@fuzz(given=PAIRS)
def test_a_pair_is_refused_or_holds_only_what_a_tokenizer_can_take(given):
    assert token_estimate.estimate(given) > 0
    before = repr(given)
    try:
        pair = Pair.parse(given)
    except ItemError as error:
        refusal = error.code
        error.message.encode()
    else:
        refusal = None
        messages = [{**each, "images": None} for each in (*pair.prompt, *pair.response)]
        json.dumps([messages, pair.text, pair.tools, pair.reference, pair.group], ensure_ascii=False).encode()
        assert all(isinstance(each["content"], str) for each in messages)
        assert pair.text is not None or (pair.prompt and pair.response[0]["role"] == "assistant")
    assert refusal in (None, "invalid_pair", "invalid_image")
    assert repr(given) == before
