import json
import subprocess
import sys

import pytest

from rewardserve.models.offline.data import DataError, examples, read_records

QUESTION = {"role": "user", "content": "Q"}
GOOD = {"prompt": "Q", "response": "a"}


def answer(text):
    return {"role": "assistant", "content": text}


def read_examples(path):
    return examples.read_examples(read_records(path))


def write(folder, *rows):
    path = folder / "rows.jsonl"
    path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("row", "pairs"),
    [
        ({**GOOD, "source": "ignored", "context": "", "chosen": None}, [GOOD]),
        ({"prompt": "Q", "responses": ["a", ""]}, [GOOD, {"prompt": "Q", "response": ""}]),
        ({"prompt": "Q", "rejected": "b", "chosen": "a"}, [GOOD, {"prompt": "Q", "response": "b"}]),
        ({"messages": [QUESTION, answer("a")]}, [GOOD]),
        ({"messages": [QUESTION], "responses": ["a"]}, [GOOD]),
        (
            {"prompt": "Q", "chosen": [QUESTION, answer("a")], "rejected": [QUESTION, answer("b")]},
            [GOOD, {"prompt": "Q", "response": "b"}],
        ),
        ({**GOOD, "tools": [{"name": "add"}]}, [{**GOOD, "tools": [{"name": "add"}]}]),
        (
            {**GOOD, "reference": 4, "task": "sum", "context": [QUESTION]},
            [{**GOOD, "reference": 4, "task": "sum"}],
        ),
        ({"prompt": "Q", "steps": ["a", "b"]}, [{"prompt": "Q", "steps": ["a", "b"]}]),
    ],
)
def test_each_form_of_row(tmp_path, row, pairs):
    assert [example.pair for example in read_examples(write(tmp_path, row))] == pairs


def test_responses_to_one_prompt_share_a_group_across_rows_and_forms(tmp_path):
    path = write(tmp_path, GOOD, {"prompt": "other", "response": "a"}, {"messages": [QUESTION, answer("b")]})
    first, other, third = read_examples(path)
    assert first.group == third.group != other.group


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"prompt": "Q"', "is not JSON"),
        ([GOOD], "one JSON object"),
        ({"prompt": "Q", "answer": "a"}, "This one has prompt, answer"),
        ({"prompt": "Q", "chosen": "a"}, "This one has prompt, chosen"),
        ({**GOOD, "responses": ["b"]}, "This one has prompt, response, responses"),
        ({"chosen": "a", "rejected": "b"}, "prompt is missing"),
        ({"prompt": "Q", "responses": "ab"}, "responses must be a list"),
        ({"prompt": "Q", "responses": []}, "responses must be a list"),
        ({"prompt": "Q", "responses": ["a", 4]}, "responses[1]: response must be a string"),
        ({"messages": [QUESTION]}, "must end with an assistant message"),
        ({**GOOD, "messages": [QUESTION]}, "both prompt and messages"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, cause):
    path = write(tmp_path, GOOD, row)
    with pytest.raises(DataError) as raised:
        read_examples(path)
    assert str(raised.value).startswith(f"{path}, row 2")
    assert cause in str(raised.value)


WITH_NEW_FIELDS = """
import dataclasses, json, sys
from rewardserve.models.core import pairs

@dataclasses.dataclass(frozen=True)
class Wider(pairs.Pair):
    persona: str | None = None
    hints: tuple[str, ...] = ()
    seconds: float | None = None
    strict: bool = False

    @classmethod
    def parse(cls, value):
        return cls()

pairs.Pair = Wider
from rewardserve.models.offline.data import columns, examples, read_records

assert columns.mistyped({"persona": "Rolle"}) is None
print(json.dumps([each.pair for each in examples.read_examples(read_records(sys.argv[1]))]))
"""


def test_a_new_field_of_pair_is_read_by_its_type(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text('prompt,response,persona,hints,seconds,strict\nQ,a,12,"[""x""]",1.5,TRUE\n')
    output = subprocess.run([sys.executable, "-c", WITH_NEW_FIELDS, path], stdout=subprocess.PIPE, check=True)
    expected = {**GOOD, "persona": "12", "hints": ["x"], "seconds": 1.5, "strict": True}
    assert json.loads(output.stdout) == [expected]


def test_a_number_about_one_response_is_not_copied_to_several(tmp_path):
    path = write(tmp_path, {"prompt": "Q", "responses": ["a"], "logprob": -1, "finished": False, "id": 7})
    assert [example.pair for example in read_examples(path)] == [{**GOOD, "finished": False}]
