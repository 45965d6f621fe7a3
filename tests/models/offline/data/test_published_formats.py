"""Rows as trainers, APIs and public data sets write them."""

import csv
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from rewardserve.models.core.pairs import Pair
from rewardserve.models.offline.data import DataError, read_records
from rewardserve.models.offline.data.examples import read_examples
from rewardserve.models.offline.data.preferences import Grading, read_preferences
from rewardserve.models.offline.evaluate.evaluate import evaluate
from rewardserve.models.offline.evaluate.predictions import ModelPredictions
from rewardserve.models.offline.evaluate.shapes import recognise
from tests.support.models.scorers import Comparator, Scorer
from tests.support.serve.score_command import LengthModel, run_score

PUBLISHED = [*map(json.loads, Path(__file__).with_name("published_rows.jsonl").read_text().splitlines())]
FORMATS = ("jsonl", "parquet", "csv")


def rows_of(topic):
    return [each["row"] for each in PUBLISHED if each["topic"] == topic]


def user(text, **more):
    return {"role": "user", "content": text, **more}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}


def sharegpt(*turns):
    return {"conversations": [{"from": speaker, "value": text} for speaker, text in turns]}


def batch(*texts, reason="stop"):
    choices = [{"message": assistant(text, refusal=None), "finish_reason": reason} for text in texts]
    reply = {"status_code": 200, "body": {"id": "c1", "model": "m", "choices": choices}}
    return {"custom_id": "r1", "prompt": "Q", "response": reply, "error": None}


def pairs(*responses, prompt="Q", **more):
    return [{"prompt": prompt, "response": response, **more} for response in responses]


def in_full(found):
    """Keeps the order of a tool's keys and the type of its numbers, which a template shows."""
    return [
        json.dumps(vars(Pair.parse(pair)) | {"prompt": messages(pair), "response": None}) for pair in found
    ]


def messages(pair):
    parsed = Pair.parse(pair)
    return [sorted(message.items()) for message in (*parsed.prompt, {"role": "|"}, *parsed.response)]


@pytest.fixture
def save(tmp_path):
    def write(rows, ending="jsonl"):
        path = tmp_path / f"rows.{ending}"
        if ending == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        elif ending == "csv":
            with path.open("w", newline="") as file:  # Like pandas, this writes a list as Python prints it.
                table = csv.DictWriter(file, list(rows[0]))
                table.writeheader()
                table.writerows(rows)
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


def read(path, columns=""):
    mapped = dict(part.split("=") for part in columns.split(",") if part)
    return in_full(each.pair for each in read_examples(read_records(path, mapped)))


TEXT = {"type": "string"}
PADDED = [
    rows_of("padding"),
    pairs("a", tools=[tool("f", x=TEXT), tool("g", y={"type": "integer", "enum": [1, None]})]),
    pairs("a", tools=[tool("f", x={**TEXT, "default": None})]) + pairs("b", tools=[tool("g", y=TEXT)]),
    pairs("a", tools=[tool("f", role=TEXT)]) + pairs("b", tools=[tool("g")]) + pairs("c", tools=None),
    pairs([assistant("", tool_calls=[call("f", a={"b": 1}), call("g", a={"c": [{"d": 1}, {"e": 2}]})])]),
    pairs([assistant("", tool_calls=[call("f")])], [assistant("", tool_calls=[call("g", role="x")])]),
    pairs("a", prompt=[user("Q"), assistant("", tool_calls=[call("f", a=1), call("g", b=2)]), user("R")]),
    pairs("a", reference={"tests": "t"}) + pairs("b", reference={"inputs": ["1"]}),
    pairs("a", metadata={"x": 1}) + pairs("b", metadata={"y": 1}),
]


@pytest.mark.parametrize("rows", PADDED)
def test_parquets_padding_does_not_reach_the_model(save, rows):
    assert read(save(rows, "parquet")) == in_full(rows)


def test_parquets_maps_and_json_columns_keep_their_own_nulls(tmp_path):
    tools = [tool("f", x={**TEXT, "default": None}, y={"default": 1})]
    columns = {
        "prompt": ["Q"],
        "response": ["a"],
        "tools": [json.dumps(tools)],
        "reference": pyarrow.array([[("a", None), ("b", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int8())),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "rows")
    assert read(tmp_path / "rows") == in_full(pairs("a", tools=tools, reference={"a": None, "b": 1}))


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
@pytest.mark.parametrize("rows", PADDED[:3])
def test_a_hub_data_sets_padding_does_not_either(save, tmp_path, monkeypatch, rows, ending):
    import datasets

    files, load = str(save(rows, ending)), datasets.load_dataset
    options = {"data_files": files, "streaming": True, "cache_dir": str(tmp_path / "cache")}
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: load(ending.rstrip("l"), **options))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    assert read("owner/set") == in_full(rows)


def test_a_scored_parquet_file_keeps_its_columns_and_says_what_structs_lose(save, tmp_path, caplog):
    path = save(rows_of("padding"), "parquet")
    run_score(LengthModel(), path, "-o", tmp_path / "out.parquet")
    given, written = map(pyarrow.parquet.read_table, (path, tmp_path / "out.parquet"))
    assert written.select(given.column_names).equals(given)
    assert caplog.text.count("their nulls are read as missing keys") == 1


@pytest.mark.parametrize("ending", FORMATS)
@pytest.mark.parametrize("columns", ["", "reference=reward_model.ground_truth"])
def test_verls_reference(save, ending, columns):
    expected = [
        pair
        for row, answer in zip(rows_of("verl"), "5976", strict=True)
        for pair in pairs(f"#### {answer}", "#### 0", prompt=row["prompt"], reference=answer)
    ]
    assert read(save(rows_of("verl"), ending), columns) == in_full(expected)


def test_a_job_that_was_begun_without_verls_reference_resumes(save, tmp_path):
    def stop(model):
        if model.seen:
            raise KeyboardInterrupt

    flags = (save(rows_of("verl")), "-o", tmp_path / "out.jsonl")
    with pytest.raises(KeyboardInterrupt):
        run_score(LengthModel(before_batch=stop), *flags, "--columns", "reference=")
    run_score(model := LengthModel(), *flags)
    assert model.seen == ["#### 7", "#### 0", "#### 6", "#### 0"]


IFEVAL = {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}


def test_a_job_that_was_begun_without_ifevals_reference_resumes(save, tmp_path):
    def stop(model):
        if model.seen:
            raise KeyboardInterrupt

    flags = (save(pairs(*"abcde", **IFEVAL)), "-o", tmp_path / "out.jsonl")
    with pytest.raises(KeyboardInterrupt):
        run_score(LengthModel(before_batch=stop), *flags, "--columns", "reference=")
    run_score(model := LengthModel(), *flags)
    assert model.seen == ["e"]


def test_ifevals_columns_may_be_headed_in_words(save):
    rows = pairs("a", **{name.replace("_", " ").title(): value for name, value in IFEVAL.items()})
    assert read(save(rows, "csv")) == in_full(pairs("a", reference=IFEVAL))


@pytest.mark.parametrize("ending", FORMATS)
@pytest.mark.parametrize("notes", [("Good.", "[Poor]"), ([4, 5], [1, 2]), ({"tone": 4}, {"tone": 1})])
def test_a_rubric_column_that_lists_no_criteria_is_not_the_pairs_rubric(save, ending, notes):
    rows = [{**pair, "rubric": note} for pair, note in zip(pairs("a", "b"), notes, strict=True)]
    assert read(save(rows, ending)) == in_full(pairs("a", "b"))


def test_a_group_is_the_same_with_a_decimal_point(save):
    records = read_records(save([*pairs("a", group=1), *pairs("b", group=1.0), *pairs("c", group=1.5)]))
    assert [str(each.fields["group"]) for each in records] == ["1", "1", "1.5"]


GAS, PERU, HALF, CAT = "Name a gas.", "Capital of Peru?", "Half of 10?", "Spell cat backwards."
TIDE = {"name": "tide", "description": "tide", "parameters": {"type": "object", "properties": {"port": TEXT}}}
TOOLS = [{"type": "function", "function": TIDE}]
CALLED = [user("Tide at Brest?"), assistant("", tool_calls=[call("tide", port="Brest")])]
RIGHT = {
    "wrapped": [
        pairs("Argon.", "Iron.", prompt=GAS),
        pairs("Lima.", prompt=PERU),
        pairs("5", prompt=HALF),
        pairs("tac", prompt=CAT),
    ],
    "two columns": [
        pairs("Argon.", "Iron.", prompt=GAS),
        pairs("Quito.", "Lima.", prompt=[user("Hi"), assistant("Hello"), user(PERU)]),
        pairs("5", "4", prompt=HALF),
        pairs("tac", "cta", prompt=CAT),
    ],
    "tools": [
        pairs("Argon.", prompt=GAS, tools=TOOLS),
        pairs("About 3 m.", prompt="Tide at Cork?", tools=TOOLS),
        pairs("Lima.", "Quito.", prompt=PERU),
        pairs("It is 5.1 m.", prompt=[*CALLED, {"role": "tool", "content": "5.1"}]),
    ],
    "bookkeeping": [
        pairs("Argon.", prompt=GAS),
        pairs("Lima.", prompt=PERU),
        pairs("5", prompt=HALF),
        pairs("tac", prompt=CAT),
    ],
}
Q, A, B = user("Q"), assistant("a"), assistant("b")
F, G = '{"name": "f", "arguments": {"x": 1}}', '{"name": "g", "arguments": "{}"}'
BOTH = assistant("", tool_calls=[call("f", x=1), call("g")])
RESULT = {"role": "tool", "content": "1"}
ONE = {"prompt": "Q", "response": "a"}
TWO = {"prompt": "Q", "response_a": "a", "response_b": "b"}
SAME_IN_ANY_FORMAT = [
    *((row, "", right) for topic in RIGHT for row, right in zip(rows_of(topic), RIGHT[topic], strict=True)),
    # Paths
    ({**ONE, "reward_model": {"style": "model", "ground_truth": "x"}}, "", pairs("a")),
    ({**ONE, "reward_model": '{"ground_truth": "5"}'}, "", pairs("a", reference="5")),
    ({**ONE, "reward_model.ground_truth": "5.0"}, "", pairs("a", reference="5.0")),
    ({**ONE, "reward_model": {"ground_truth": "5"}}, "reference=", pairs("a")),
    ({**ONE, "reward_model": {"ground_truth": "5"}, "reference": "6"}, "", pairs("a", reference="6")),
    (
        {**ONE, "Extra Info": {"Gold-Answer": [1, 2]}},
        "reference=extra info.gold-answer.-1",
        pairs("a", reference=2),
    ),
    ({**ONE, "x.y": {"z": '{"w": [7]}'}}, "reference=x.y.z.w[0]", pairs("a", reference=7)),
    ({**ONE, "metadata": {"x": 1}}, "reference=metadata.x", pairs("a", reference=1, metadata={"x": 1})),
    ({"row": {"q": "Q", "a": [{"t": "a"}, {"t": "b"}]}}, "prompt=row.q,responses=row.a[].t", pairs("a", "b")),
    ({"prompt": "Q", "a+b": "a", "a": "x", "b": "y"}, "response=a+b", pairs("a")),
    (
        {"prompt": json.dumps([Q]), "response": json.dumps([A])},
        "prompt=prompt.*,response=response.*",
        pairs("a"),
    ),
    # Objects around a response
    (
        {"prompt": "Q", "answers": [{"answer": "a", "rank": 1}, {"answer": "b", "rank": 2}]},
        "",
        pairs("a", "b"),
    ),
    ({"prompt": "Q", "responses": [A, B]}, "", pairs("a", "b")),
    ({"prompt": "Q", "completions": [{"response": "a", "n": 1}]}, "rating=completions.n", pairs("a")),
    (
        {"prompt": "Q", "completions": [{"response": "a"}, {"response": "b"}]},
        "response=completions.1.response",
        pairs("b"),
    ),
    (batch("a"), "response=response.body.choices.0.message.content", pairs("a")),
    (batch("a"), "response=response.body.choices.message", pairs("a")),
    (batch("a", "b"), "responses=response.body.choices.*.message", pairs("a", "b")),
    (batch("a", "b"), "", pairs("a", "b")),
    (batch("a", reason="length"), "", pairs("a", finished=False)),
    (
        batch("a", "b", reason="length"),
        "responses=response.body.choices.message.content",
        pairs("a", "b", finished=False),
    ),
    ({**ONE, "why": "length"}, "finished=why", pairs("a", finished=False)),
    # Responses in separate columns
    ({"prompt": "Q", "Response B": "", "Response A": "007"}, "", pairs("007", "")),
    ({"prompt": "Q", "output_10": "c", "output_2": "b", "output_1": "a"}, "", pairs("a", "b", "c")),
    ({**TWO, "answer": "gold", "winner": "?"}, "", pairs("a", "b")),
    ({**TWO, "response": "c"}, "", pairs("c")),
    ({**TWO, "context": "A child."}, "", pairs("a", "b", context="A child.")),
    ({"prompt": "Q", "left": "1", "right": {"t": "2"}}, "responses=left+right.t", pairs("1", "2")),
    ({"conversation_a": [Q, A], "conversation_b": [Q, B]}, "", pairs("a", "b")),
    ({"conversation_a": [Q, A, Q, A], "conversation_b": [Q, B, Q, B]}, "", pairs([A, Q, A], [B, Q, B])),
    ({"prompt": '["Q"]', "response_a": '["a"]', "response_b": '["b"]'}, "", pairs("a", "b")),
    (
        {"prompt": '["Q","Q"]', "response_a": '["a","a"]', "response_b": '["a","b"]'},
        "",
        pairs("a", "b", prompt=[Q, A, Q]),
    ),
    ({"prompt": "Q", "response_a": '["a"]', "response_b": '["b"]'}, "", pairs('["a"]', '["b"]')),
    # Tools
    ({**ONE, "tools": ""}, "", pairs("a")),
    ({**ONE, "tools": [json.dumps(TIDE)]}, "", pairs("a", tools=[TIDE])),
    ({"messages": json.dumps([Q, A])}, "", pairs("a")),
    ({"messages": [Q, assistant("", tool_calls=f"[{F}, {G}]")]}, "", pairs([BOTH])),
    (sharegpt(("human", "Q"), ("function_call", f"[{F}, {G}]")), "", pairs([BOTH])),
    (sharegpt(("Human", "Q"), ("function_call", F), ("function_call", G)), "", pairs([BOTH])),
    (sharegpt(("user", "Q"), ("gpt", "a"), ("function_call", f"[{F}, {G}]")), "", pairs([BOTH | A])),
    (sharegpt(("human", "Q"), ("function_response", "1"), ("gpt", "a")), "", pairs("a", prompt=[Q, RESULT])),
    (
        {
            "messages": [
                Q,
                *({"role": "tool_call", "content": x} for x in (F, G)),
                RESULT | {"role": "tool_response"},
                A,
            ]
        },
        "",
        pairs("a", prompt=[Q, BOTH, RESULT]),
    ),
    (
        {
            "messages": [
                Q,
                assistant(None, function_call=json.loads(G)),
                RESULT | {"role": "function", "name": "g"},
                A,
            ]
        },
        "",
        pairs("a", prompt=[Q, assistant("", tool_calls=[call("g")]), RESULT | {"name": "g"}]),
    ),
    # Other keys of a message
    (
        {"messages": [user("Q", header={"agent": "x"}, toxic=False), assistant("a", annotator="n7")]},
        "",
        pairs("a"),
    ),
    ({"chosen": [user("Q", id=1), A], "rejected": [user("Q", id=2), B]}, "", pairs("a", "b")),
    ({"prompt": "Q", "responses": [[assistant("a", weight=0)], [B]]}, "", pairs("a", "b")),
    ({"messages": [Q, assistant("a", finish_reason="length")]}, "", pairs("a", finished=False)),
    ({"messages": [Q, assistant(None, refusal="a")]}, "", pairs("a")),
    (
        {"messages": [Q, assistant("a", thinking="t", weight=1)]},
        "",
        pairs([assistant("a", reasoning_content="t")]),
    ),
    (
        {
            "conversations": [
                {"from": "human", "value": "Q", "text": "Q"},
                {"from": "gpt", "value": "a", "reasoning": "t"},
            ]
        },
        "",
        pairs([assistant("a", reasoning_content="t")]),
    ),
]


@pytest.mark.parametrize("ending", FORMATS)
@pytest.mark.parametrize(("row", "columns", "expected"), SAME_IN_ANY_FORMAT)
def test_a_row_gives_the_pairs_that_its_author_meant(save, caplog, ending, row, columns, expected):
    if ending == "csv" and "custom_id" in row and not columns:
        read(save([row], ending))  # A response's cell is text, whatever it looks like, until it is mapped.
        assert "--columns 'response=response.*' decodes it" in caplog.text
        columns = "response=response.*"
    assert read(save([row], ending), columns) == in_full(expected)


def test_each_dropped_key_is_told_once_and_stays_in_the_output(save, tmp_path, caplog):
    rows = rows_of("bookkeeping") * 2
    run_score(LengthModel(), save(rows), "-o", output := tmp_path / "out.jsonl")
    for key in ("weight", "language", "redacted", "loss", "id"):
        assert caplog.text.count(f"the key {key!r} of its messages is not shown to the model") == 1
    written = map(json.loads, output.read_text().splitlines())
    assert all(row.items() <= each.items() for row, each in zip(rows, written, strict=True))


def test_the_best_of_two_columns_replaces_them(save, tmp_path):
    run_score(
        LengthModel(), save(rows_of("two columns")[:1]), "-o", output := tmp_path / "o.jsonl", "--best", 1
    )
    best = {"prompt": GAS, "response": "Argon.", "response_index": 0, "score": 6}
    assert json.loads(output.read_text()) == {
        "overall_preference": -2,
        **best,
        "score_model_fingerprint": "f1",
    }


@pytest.mark.parametrize(
    ("row", "columns", "cause"),
    [
        ({**ONE, "extra": {"answer": 1}}, "reference=extra.anser", "extra has no 'anser'; it has answer"),
        ({**ONE, "extra": [1]}, "reference=extra.1", "extra has no '1'; it is a list of 1"),
        ({**ONE, "extra": "{oops"}, "reference=extra.a", "extra has no 'a'; it is '{oops'"),
        (ONE, "responses=response+other", "has no column 'other'"),
        (batch("a", "b"), "response=response.body.choices.message", "2 values for one response"),
        (batch(), "", "responses must be a list that is not empty"),
        (batch("a") | {"prompt": None}, "", "Join it to its request by custom_id"),
        (batch() | {"response": None, "error": {"code": "expired"}}, "", "its request failed: .*expired"),
        (batch() | {"response": {"body": {"error": "too long"}}}, "", "its request failed: 'too long'"),
        ({"prompt": "Q", "response": {"text": "a", "answer": "b"}}, "", "say which is the response"),
        ({"prompt": "Q", "response": {"text": "a", "reasoning": "b"}}, "", "say which is the response"),
        ({"prompt": "Q", "responses": [Q, A]}, "", "one conversation, not a list of responses"),
        ({**TWO, "output1": "c", "output2": "d"}, "", "the responses could be"),
        ({**TWO, "response_b": None}, "", "response is missing or null"),
        ({**TWO, "finished": [True]}, "", "2 response.s. but 1 in finished"),
        ({**ONE, "tools": '[{"name": '}, "", "tools must be a list, or the JSON text of one"),
        (sharegpt(("human", "Q"), ("function_call", "f(1)")), "", "a function_call turn must hold JSON"),
        (sharegpt(("human", "Q"), ("function_call", '{"name": "f", "args": {}}')), "", "must hold JSON"),
        (sharegpt(("narrator", "Q"), ("gpt", "a")), "", "not 'narrator'"),
        *(
            ({"messages": [Q, assistant("a", **{key: "x"})]}, "", f"unknown field '{key}'")
            for key in ("tool_responses", "channel", "images", "Content", "reasoning_contnet", "toolcalls")
        ),
    ],
)
def test_what_is_unclear_is_refused_by_its_cause(save, row, columns, cause):
    with pytest.raises(DataError, match=f"row 1.*{cause}"):
        read(save([row]), columns)


def test_messages_as_numpy_prints_them_are_not_taken_for_text(save):
    with pytest.raises(DataError, match="as NumPy prints it"):
        read(save([{"prompt": f"[{Q}\n {Q}]", "response": "a"}], "csv"))


NUMBERED = {"prompt": "Q", "response_1": "a", "response_2": "b"}
PKU = {"prompt": "Q", "response_0": "a", "response_1": "b", "better_response_id": 0, "safer_response_id": 1}


@pytest.mark.parametrize("ending", FORMATS)
@pytest.mark.parametrize(
    ("row", "columns", "winner"),
    [
        *zip(rows_of("two columns"), [{}] * 4, ["Argon.", "Lima.", "5", "tac"], strict=True),
        (PKU, {"winner": "safer_response_id"}, "b"),
        (PKU, {"winner": "better_response_id"}, "a"),
        ({**NUMBERED, "preference_strength": 1}, {}, "b"),
        ({**NUMBERED, "preference": 1.0}, {}, "a"),
        ({**NUMBERED, "overall_preference": -1}, {"responses": "response_2+response_1"}, "a"),
        ({**NUMBERED, "verdict": -1}, {"overall_preference": "verdict"}, "a"),
        ({**NUMBERED, "overall_preference": 0}, {}, None),
        ({**TWO, "Winner": "Response B", "label": 0}, {}, "b"),
        ({**TWO, "label": "A"}, {}, "a"),
        ({**NUMBERED, "prompt": "Average", "Overall Preference": "\N{MINUS SIGN}2"}, {}, "a"),
        ({**TWO, "winner": "tie (bothbad)"}, {}, None),
        ({**TWO, "winner_model_a": 0, "winner_model_b": 1, "winner_tie": 0}, {}, "b"),
        ({**TWO, "winner_model_a": 0, "winner_model_b": 0, "winner_tie": 1}, {}, None),
        ({"prompt": "Q", "left": "a", "right": "b", "winner": "right"}, {"responses": "left+right"}, "b"),
    ],
)
def test_eval_and_fit_read_the_winner(save, ending, row, columns, winner):
    records = list(read_records(save([row], ending), columns))
    [labelled] = recognise(records)().read(records)
    won = [labelled.pairs[better]["response"] for better in labelled.comparisons[0]]
    assert won == ([winner] if winner else [])
    if winner:
        found = read_preferences(records, Grading())
        assert [found.responses[better].pair["response"] for better, _ in found.pairs["reward"]] == [winner]


@pytest.mark.parametrize("target", [Scorer(), Comparator(lambda a, b: 0.9 if a > b else 0.1)])
def test_accuracy_omits_the_rows_that_people_called_a_tie(save, target):
    rows = [
        {"prompt": f"Q{n}", "response_a": "2", "response_b": "1", "winner": w}
        for n, w in enumerate(["a", "tie", "b", "a"])
    ]
    records = list(read_records(save(rows)))
    shape = recognise(records)()
    labelled = shape.read(records)
    found = evaluate(
        shape, labelled, [ModelPredictions.of(target, labelled, shape.predict(target, labelled))]
    )
    assert found.models[0].figures["accuracy"].value == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([PKU], "row 1: the winner could be better_response_id or safer_response_id"),
        ([{**TWO, "winner": 1}], "row 1: its winner, 1, does not say which of response_a and response_b"),
        ([{**NUMBERED, "label": 0}], "row 1: its label, 0, does not say"),
        ([{**NUMBERED, "label": True}], "row 1: its label, True, does not say"),
        ([{**NUMBERED, "overall_preference": 5}], "row 1: its overall_preference, 5, does not say"),
        ([{**TWO, "overall_preference": 1}], "does not say"),
        ([{**TWO, "winner_model_a": 0.7, "winner_model_b": 0.3}], "does not say"),
        ([{**TWO, "winner": None}, {**TWO, "winner": "a"}], "row 1 has no winner; fill it in"),
        ([{**ONE, "rating": None}, {**ONE, "rating": 2}], "row 1 has no rating; fill it in"),
        ([{**ONE, "rating": float("nan")}, {**ONE, "rating": 2}], "row 1 has no rating; fill it in"),
        ([ONE, ONE, {**ONE, "human": 2}], "row 1 has no human; fill it in"),
        ([{**ONE, "correct": None}, {**ONE, "correct": True}], "row 1 has no correct; fill it in"),
        (
            [{"steps": ["a"], "label": None}, {"steps": ["a"], "label": 0}],
            "row 1 has no first_error or label",
        ),
        (
            [{"prompt": "Q", "chosen": "a"}, {"prompt": "Q", "chosen": "a", "rejected": "b"}],
            "row 1 has no rejected",
        ),
        ([{**ONE, "rating": None}], r"its columns are prompt, response, rating \(blank\)"),
    ],
)
def test_a_label_that_is_blank_or_unclear_is_named(save, rows, cause):
    records = list(read_records(save(rows)))
    with pytest.raises(DataError, match=cause):
        recognise(records)().read(records)


def test_a_wrapped_response_that_was_cut_off_or_filtered_is_unfinished(save):
    rows = [
        batch("a", reason="content_filter"),
        {"prompt": "Q", "responses": [{"response": "a", "finished": False}]},
    ]
    for row in rows:
        assert read(save([row])) == in_full(pairs("a", finished=False))
