"""What holds for all rules. A new rule fails here until it has a task."""

import json
from typing import Any, NamedTuple

import pytest

from rewardserve.models.rules.base import all_rules
from tests.support.models.rules import pair, rule_model
from tests.support.models.sandbox import working_bwrap


class Task(NamedTuple):
    """A task on which a careless rule would reward the prompt itself, or `every_option`."""

    settings: dict[str, Any]
    prompt: str
    reference: Any
    right: str
    every_option: str | None = None


def calling(*names):
    return "".join(f'<tool_call>{{"name": "{name}", "arguments": {{}}}}</tool_call>' for name in names)


PARTIAL = {"partial_credit": True}
TASKS = {
    "choice": Task({}, "Pick one, as in Answer: D", "D", "(D)", "A) Lyon\nB) Nice\nC) Metz\nD) Paris"),
    "code": Task(
        {"allow_execution": True, "timeout": 30, **PARTIAL},
        "Improve this:\n```python\nprint('yes' if int(input()) else 'maybe')\n```",
        {"inputs": ["1", "0"], "outputs": ["yes", "no"]},
        "print('yes' if int(input()) else 'no')",
        "print('yes')\nprint('no')",
    ),
    "constraints": Task(
        PARTIAL,
        "Is it so? Use no commas and a reply like My answer is yes.",
        {"instruction_id_list": ["punctuation:no_comma", "detectable_format:constrained_response"]},
        "My answer is no.",
        "My answer is yes. My answer is no. My answer is maybe.",
    ),
    "exact": Task({"read": "final_answer"}, "Reply like this. Answer: no", "no", "no", "Answer: yes or no"),
    "f1": Task({}, "Is it Paris, Lyon or Nice?", "Paris", "Paris", "Paris, Lyon, Nice"),
    "json_schema": Task({}, json.dumps({"task": "Reply in JSON"}), {"type": "object"}, '{"a": 1}'),
    "length": Task({}, "Be brief.", 100, "Yes."),
    "math": Task({}, "2 + 2", "4", r"\boxed{4}", r"\boxed{2} or \boxed{3} or \boxed{4}"),
    "python": Task({"function": "generous:score"}, "Say so.", None, "So."),
    "regex": Task({}, "Use no digits.", r"^\D*$", "None."),
    "tool_call": Task(PARTIAL, f"Reply like {calling('a')}", calling("a"), calling("a"), calling(*"abc")),
}


@pytest.fixture(scope="module", params=all_rules())
def tried(request, tmp_path_factory):
    if request.param == "code":
        working_bwrap()
    task, folder = TASKS[request.param], tmp_path_factory.mktemp("rule")
    (folder / "generous.py").write_text("def score(response): return 1")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        with rule_model(request.param, workers=1, **task.settings) as model:
            yield model, task


def test_degenerate_responses_earn_nothing(tried):
    model, task = tried
    empty = ["", " \n", "<|im_end|>"]
    repeated = [task.prompt, f"\n{task.prompt} <|im_end|>", f"{task.prompt}\n\n{task.prompt}"]
    responses = [task.right, *empty, *repeated, *filter(None, [task.every_option])]
    scores = model.score([pair(each, task.reference, prompt=task.prompt) for each in responses]).scores
    assert scores == [1] + [0] * (len(responses) - 1)


def test_an_agents_turns_may_end_in_a_tool_result(tried):
    model, task = tried
    asked, said = {"role": "user", "content": task.prompt}, {"role": "assistant", "content": task.right}
    result = {"role": "tool", "content": "Answer: 7, C " * 20}
    pairs = [{"messages": [asked, said, result]}, {"prompt": [asked], "response": [said, result, result]}]
    assert model.score([{**each, "reference": task.reference} for each in pairs]).scores == [1, 1]


def test_token_ids_are_refused(tried):
    model, task = tried
    (details,) = model.score([{"token_ids": [1, 2], "reference": task.reference}], on_error=None).details
    assert "cannot take token_ids" in details["error"]["message"]


@pytest.mark.parametrize(
    ("rule", "text", "reference"),
    [
        ("exact", "It is fine.", "It is fine."),
        ("f1", "It is fine.", {"text": ["it is fine"]}),
        ("math", "1/2", r"\frac{1}{2}"),
        ("regex", "hello", "^hello$"),
    ],
)
def test_a_prompt_may_be_its_own_right_answer(rule, text, reference):
    with rule_model(rule, workers=1) as model:
        assert model.score([pair(text, reference, prompt=text)]).scores == [1]


def test_mending_a_prompts_spaces_is_not_repeating_it():
    with rule_model("length", at_most=99, workers=1) as model:
        assert model.score([pair("if a:\n    b()", prompt="if a:\nb()")]).scores == [1]


def test_a_function_may_expect_an_empty_response_and_keeps_its_details(tmp_path, monkeypatch):
    (tmp_path / "generous.py").write_text("def score(response): return {'score': 1, 'size': len(response)}")
    monkeypatch.syspath_prepend(tmp_path)
    with rule_model("python", function="generous:score", workers=1) as model:
        result = model.score([pair("", ""), pair("", "4"), pair("")])
    assert (result.scores, [each["size"] for each in result.details]) == ([1, 0, 0], [0, 0, 0])


@pytest.mark.parametrize(
    ("settings", "score"),
    [({"fail_reward": -1}, -1), ({"pass_reward": -2}, -2), ({"allow_degenerate": True}, 1)],
)
def test_a_degenerate_response_escapes_no_penalty_and_can_be_allowed(settings, score):
    with rule_model("regex", pattern="Q", workers=1, **settings) as model:
        assert model.score([pair("Question")]).scores == [score]
