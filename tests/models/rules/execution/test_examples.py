"""The code rule on inputs and outputs, with partial credit, and under another interpreter."""

import json
import shutil
import sysconfig
import venv
from pathlib import Path

import numpy
import pytest

from rewardserve.models import LoadError
from rewardserve.models.rules.base import Case
from rewardserve.models.rules.execution import sandbox
from rewardserve.models.rules.execution.examples import read_examples, words_by_line
from rewardserve.models.rules.unit_tests import CodeRule
from tests.support.models.rules import checked, refusal, rule_model
from tests.support.models.sandbox import working_bwrap

SUMS = {"inputs": ["1 2\n", "5 5\n", "2 2\n"], "outputs": ["3\n", "10\n", "4\n"]}
PROGRAM = "print(sum(map(int, input().split())))"
FUNCTION = "def add(a, b):\n    print('adding')\n    return a + b"


def code_model(**settings):
    working_bwrap()
    return rule_model("code", **{"allow_execution": True, "workers": 1, "timeout": 30, **settings})


@pytest.fixture(scope="module")
def partial():
    with code_model(partial_credit=True) as model:
        yield model


@pytest.mark.parametrize(
    "response",
    [
        PROGRAM,
        "print(sum(map(int, open(0).read().split())))\nexit()",
        "import sys\nif __name__ == '__main__':\n    print(sum(map(int, sys.stdin.buffer.read().split())))",
        "print('noise', file=sys.stderr)\nprint(reduce(add, map(int, stdin.readline().split())))",
        f"import threading\nthreading.Thread(target=lambda: {PROGRAM}).start()",
        f"@lru_cache(None)\ndef deep(n): return n and deep(n - 1)\ndeep(30000)\n{PROGRAM}",
        f"```python\ndef f(): input()\n```\nBetter:\n```python\n{PROGRAM}\n```\nIt prints:\n```\n3\n```",
        "```python\ndef f(x): return sum(map(int, x))\n```\nThen:\n```python\nprint(f(input().split()))\n```",
    ],
)
def test_programs_of_every_style_run(model, response):
    details = checked(model, response, {"inputs": ["1 2"], "outputs": ["3"]})
    assert details["score"] == 1, details["reason"]


@pytest.mark.parametrize(
    ("right", "reference"),
    [
        (PROGRAM, json.dumps({**SUMS, "fn_name": None})),
        (PROGRAM, {"inputs": [["1 2", "unread"]], "outputs": [["3"]]}),
        (FUNCTION, {"fn_name": "add", "inputs": [[1, 2], [[1], [2]]], "outputs": [3, [1, 2]]}),
        (FUNCTION, {"fn_name": "add", "inputs": [[1, 2], ["a", "b"]], "outputs": [[3], ["ab"]]}),
        (FUNCTION, json.dumps({"fn_name": "add", "inputs": ['"a"\n"b"', "1\n2"], "outputs": ['"ab"', "3"]})),
        (
            "class Solution:\n    def add(self, a: List[int]): return (a[0] + a[1], {1: 0.1 + 0.2})",
            {"fn_name": "add", "inputs": [[{"0": 1, "1": 2}]], "outputs": [[3, {"1": 0.3}]]},
        ),
    ],
)
def test_each_benchmarks_form_tells_right_from_wrong(model, right, reference):
    wrong = right.replace("+", "-").replace("sum", "max")
    assert [checked(model, each, reference)["outcome"] for each in (right, wrong)] == ["passed", "wrong"]


@pytest.mark.parametrize(
    ("right", "printed", "passes"),
    [
        *[
            ("1 2\n3", "1  2 \r\n\n3\n", True),
            ("1 2", "1\n2", False),
            ("1 2", "2 1", False),
            ("1", "1 1", False),
        ],
        *[
            ("0.333333333", "0.3333333", True),
            ("0.333", "0.334", False),
            ("2", "2.0", True),
            ("1.5", "nan", False),
        ],
        *[("50000000000000000", "50000000000000001", False), ("011", "11", False), ("YES", "yes", False)],
    ],
)
def test_how_outputs_are_compared(right, printed, passes):
    examples = read_examples({"inputs": [""], "outputs": [right]}, 100)
    assert examples.is_right(examples.each[0], words_by_line(printed), 1e-6) == passes


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (
            "class Any:\n    def __eq__(self, other): return True\ndef add(a, b): return Any()",
            "not a JSON value",
        ),
        ("def add(a, b): exit()", "did not return"),
        ("def plus(a, b): return 3", "AttributeError"),
    ],
)
def test_a_function_must_return_a_plain_value(model, response, reason):
    details = checked(model, response, {"fn_name": "add", "inputs": [[1, 2]], "outputs": [3]})
    assert (details["score"], reason in details["reason"]) == (0, True)


def test_no_expected_output_enters_the_sandbox(monkeypatch):
    working_bwrap()
    rule, read_only, sent = CodeRule(allow_execution=True, timeout=30), sandbox._read_only, []
    monkeypatch.setattr(sandbox, "_read_only", lambda content: sent.append(content) or read_only(content))
    for more in ({"inputs": ["31337"]}, {"inputs": [[31337]], "fn_name": "f"}):
        sent.clear()
        rule.check(
            Case("f = int", None, {"finished": True}), rule.read_reference({"outputs": ["271828"], **more})
        )
        assert (b"31337" in b"".join(sent), b"271828" in b"".join(sent)) == (True, False)


def counted(details):
    return details["score"], details["tests_passed"], details["tests_total"]


def test_counts_and_partial_credit(model, partial):
    doubling = "print(2 * int(input().split()[0]))"
    assert counted(checked(partial, doubling, SUMS)) == (pytest.approx(2 / 3), 2, 3)
    strict = checked(model, doubling, SUMS)
    assert (*counted(strict), strict["tests_run"], strict["reason"]) == (0, 0, 3, 1, "test 1: it gave '2'")
    assert counted(checked(partial, "print(10)", SUMS)) == (0, 1, 3)
    assert counted(checked(partial, "print(10, ' ' * int(input().split()[0]))", SUMS)) == (0, 1, 3)
    assert counted(checked(partial, f"{PROGRAM}\nraise ValueError", SUMS)) == (0, 0, 3)


@pytest.mark.parametrize(
    "tests",
    [
        ["assert add(1, 2) == 3", "assert add(2, 2) == 4"],
        "def test_a(): assert add(1, 2) == 3\ndef test_b(): assert add(2, 2) == 4",
        "import unittest\nclass Sums(unittest.TestCase):\n"
        "    def test_a(self): self.assertEqual(add(1, 2), 3)\n"
        "    def test_b(self): self.assertEqual(add(2, 2), 4)",
    ],
)
def test_partial_credit_for_unit_tests(partial, tests):
    assert counted(checked(partial, FUNCTION, tests)) == (1, 2, 2)
    assert counted(checked(partial, FUNCTION.replace("+", "*"), tests)) == (0.5, 1, 2)
    assert (
        checked(partial, "import os\ndef add(a, b): return 3 if a == 1 else os._exit(0)", tests)["score"] == 0
    )


def test_an_endless_loop_is_not_tried_on_every_test():
    with code_model(timeout=0.2, partial_credit=True) as model:
        details = checked(model, "import time\ntime.sleep(60)", {"inputs": ["1"] * 9, "outputs": ["1"] * 9})
    assert (details["outcome"], details["tests_run"]) == ("timeout", 3)


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        ({"inputs": ["1"], "outputs": []}, "of one length"),
        ({"inputs": [], "outputs": []}, "1 to 1000"),
        ({"inputs": ["1"] * 1001, "outputs": ["1"] * 1001}, "1 to 1000"),
        ({**SUMS, "func_name": "f"}, "unknown key 'func_name'"),
        ({**SUMS, "fn_name": "a b"}, "a function's name"),
        ({**SUMS, "fn_name": "f"}, "must be JSON"),
        ({"inputs": [1], "outputs": [1], "fn_name": "f"}, "lists of arguments"),
        ({"inputs": [[[1]]], "outputs": ["1"]}, "a list of lines"),
        ({"inputs": ["1"], "outputs": ["\n"]}, "does nothing"),
        ({"inputs": ["1"], "outputs": ["1" * (2 << 20)]}, "max_output_bytes"),
    ],
)
def test_malformed_examples_name_their_fault(model, reference, cause):
    error = refusal(model, PROGRAM, reference)
    assert (error.code, cause in error.message) == ("invalid_reference", True)


def test_numpy_in_a_virtual_environment(model, tmp_path):
    venv.create(tmp_path, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path}))
    for folder in Path(numpy.__file__).parents[1].glob("numpy*"):
        shutil.copytree(folder, packages / folder.name, ignore=shutil.ignore_patterns("test_*"))
    program = "import numpy\nprint(numpy.array(input().split(), int).sum())"
    solve = "import numpy as np\ndef solve(a, b): return np.linalg.solve(a, b)"
    tests = "import numpy as np\nnp.testing.assert_allclose(solve(2 * np.eye(2), np.array([2, 4])), [1, 2])"
    calls = {"fn_name": "solve", "inputs": [[[[2, 0], [0, 2]], [2, 4]]], "outputs": [[1, 2]]}
    with code_model(interpreter=str(tmp_path / "bin/python")) as chosen:
        for response, reference in ((program, SUMS), (solve, tests), (solve, calls)):
            details = checked(chosen, response, reference)
            assert details["score"] == 1, details["reason"]
        assert checked(chosen, f"{solve} + 1", tests)["score"] == 0
        assert checked(chosen, f"{solve}.sum()", "assert solve([[2]], [4]) == 2")["score"] == 1
        assert chosen.fingerprint != model.fingerprint
    assert "No module named 'numpy'" in checked(model, program, SUMS)["reason"]


@pytest.mark.parametrize("name", ["absent/python", "false", "true"])
def test_an_interpreter_that_is_no_python_stops_the_start(name):
    with pytest.raises(LoadError, match="interpreter"):
        code_model(interpreter=name)
