import itertools
import threading
from collections import defaultdict
from types import SimpleNamespace

import pytest

from rewardserve.clients import AsyncRewardClient, RewardClient
from rewardserve.clients.search import Generated, SearchFailed, beam_search, sample_best
from rewardserve.models import load
from tests.support.models.checkpoints import reference_scores, save_classifier
from tests.support.models.group_judge import grade_by_length
from tests.support.models.process_models import save_trl_prm, trl_scores
from tests.support.models.questions import mock_endpoint
from tests.support.serve.listening import listening
from tests.support.serve.server import app_client
from tests.support.serve.streaming_generator import streaming_generator
from tests.test_docs import DOCS, blocks


class Table:
    """A scorer that looks each response up, with its steps joined by nothing."""

    def __init__(self, scores, fingerprints=("same",)):
        self.scores, self.fingerprints, self.pairs = scores, itertools.cycle(fingerprints), []

    def score(self, pairs):
        self.pairs += pairs
        scores = [self.scores["".join(pair.get("steps") or pair["response"])] for pair in pairs]
        return SimpleNamespace(
            model="table",
            fingerprint=next(self.fingerprints),
            usage=SimpleNamespace(tokens=len(pairs), computed_tokens=0),
            scores=[99.0 if isinstance(each, str) else each for each in scores],
            details=[{"error": {"message": each}} if isinstance(each, str) else {} for each in scores],
        )


def in_turn(*outputs):
    remaining = iter(outputs)
    return lambda *_: next(remaining)


def tree(branches):
    """Gives each partial solution's next steps in turn. One with none listed is complete."""
    cycles = defaultdict(
        lambda: itertools.repeat(""), {key: itertools.cycle(to) for key, to in branches.items()}
    )
    return lambda prompt, steps: next(cycles["".join(steps)])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = save_classifier(tmp_path_factory.mktemp("model"))
    with load(folder) as model, listening(app_client(model).app) as url, RewardClient(url) as client:
        yield SimpleNamespace(folder=folder, model=model, url=url, client=client)


@pytest.mark.parametrize("scorer", ["client", "model"])
def test_samples_are_ordered_as_transformers_scores_them(served, scorer):
    responses = ["Paris.", "It is Rome.", "No idea", "Paris."]
    scores = reference_scores(served.folder, [("Capital?", each) for each in responses])
    expected = sorted(dict(zip(responses, scores, strict=True)).items(), key=lambda each: -each[1])
    result = sample_best(getattr(served, scorer), in_turn(*responses), "Capital?", n=4)
    assert [each.text for each in result.candidates] == [text for text, _ in expected]
    assert result.best.score == pytest.approx(expected[0][1], abs=1e-4)
    assert result.usage.tokens == sum(each.details["tokens"] for each in result.candidates)


def test_scoring_begins_before_generation_ends():
    scored = threading.Event()

    class Signalling(Table):
        def score(self, pairs):
            scored.set()
            return super().score(pairs)

    outputs = iter([lambda: "a", lambda: "b" if scored.wait(30) else "waited"])
    result = sample_best(Signalling({"a": 0, "b": 1}), lambda _: next(outputs)(), "Q", n=2, concurrency=1)
    assert result.best.text == "b"


def test_neither_a_cut_off_response_nor_a_fallback_score_wins():
    table = Table({"cut": 5, "whole": 1, "bad": "too long"})
    generate = in_turn(Generated("cut", "length"), "bad", "whole")
    result = sample_best(table, generate, "Q", n=3, concurrency=1, shared={"reference": 4})
    assert [(each.text, each.finished) for each in result.candidates] == [("whole", True), ("cut", False)]
    assert table.pairs[0] == {"prompt": "Q", "response": "cut", "reference": 4, "finished": False}


@pytest.mark.parametrize(("beams", "expected"), [(1, ("a", "x")), (2, ("b", "y"))])
def test_a_wider_beam_finds_what_a_greedy_one_passes(beams, expected):
    table = Table({"a": 0.9, "b": 0.8, "ax": 0.5, "ay": 0.4, "bx": 0.1, "by": 0.7})
    result = beam_search(
        table, tree({"": "ab", "a": "xy", "b": "xy"}), "Q", beams=beams, samples=2, concurrency=1
    )
    assert (result.best.steps, result.best.text, result.best.finished) == (
        expected,
        "\n\n".join(expected),
        True,
    )


def test_a_search_that_runs_out_of_steps_says_so_and_keeps_what_had_ended():
    table = Table({"a": 0.9, "aa": 0.9, "b": 0.1})
    generate = tree({"": ["a", Generated("b")], "a": "a"})
    result = beam_search(table, generate, "Q", beams=1, samples=2, max_steps=2, concurrency=1)
    assert [(each.steps, each.finished) for each in result.candidates] == [
        (("b",), True),
        (("a", "a"), False),
    ]


def test_a_beam_as_wide_as_the_tree_finds_its_best_solution_and_shares_its_prefixes(tmp_path):
    folder, question, steps = save_trl_prm(tmp_path), "What is 17 times 6? " * 5, ["Add 3.", "Halve it."]
    generate = tree(
        {"".join(path): steps for depth in range(3) for path in itertools.product(steps, repeat=depth)}
    )
    expected = {path: trl_scores(folder, question, path)[-1] for path in itertools.product(steps, repeat=3)}
    with load(folder, layout="trl-prm") as model:
        result = beam_search(model, generate, question, beams=8, samples=2, concurrency=1, aggregate="last")
    assert {each.steps: each.score for each in result.candidates} == pytest.approx(expected, abs=1e-4)
    assert result.best.steps == max(expected, key=expected.get)
    assert result.usage.computed_tokens < result.usage.tokens / 3


@pytest.mark.parametrize(
    ("search", "error", "message"),
    [
        (lambda: sample_best(Table({"a": "too long"}), lambda _: "a", "Q"), SearchFailed, "too long"),
        (lambda: beam_search(Table({}), lambda *_: "", "Q"), SearchFailed, "wrote nothing"),
        (lambda: beam_search(Table({"a": 1}, "12"), tree({"": "a"}), "Q"), SearchFailed, "model changed"),
        (lambda: sample_best(Table({}), lambda _: 1 / 0, "Q"), ZeroDivisionError, "division"),
        (lambda: sample_best(Table({}), lambda _: ["a"], "Q"), TypeError, "not list"),
        (lambda: Generated("a", "max_tokens"), ValueError, "finish_reason must be"),
        (lambda: sample_best(Table({}), str, "Q", n=0), ValueError, "n must be"),
        (lambda: sample_best(AsyncRewardClient(), str, "Q"), TypeError, "to_thread"),
    ],
)
def test_a_search_with_no_answer_names_the_cause(search, error, message):
    with pytest.raises(error, match=message):
        search()


def test_grades_within_a_group_are_not_compared_across_calls(monkeypatch):
    with mock_endpoint(monkeypatch) as endpoint:
        endpoint.reply = grade_by_length
        with (
            load(kind="judge", verdict="group", scale=[0, 9], **endpoint.settings) as judge,
            listening(app_client(judge).app) as url,
            RewardClient(url) as client,
        ):
            for scorer in (judge, client):
                with pytest.raises(SearchFailed, match="then call rerank"):
                    sample_best(scorer, in_turn("a", "bb"), "Q", n=2)


def test_the_guides_examples_run(served):
    numbers, variables = itertools.count(), {}

    def write(body):
        return ("So 102." if len(body["messages"]) > 1 else f"Take {next(numbers)}.\n\nSo 102."), "stop"

    with streaming_generator(write) as (url, _):
        for code in blocks(DOCS / "guides/search.md", "python"):
            exec(
                code.replace("http://127.0.0.1:8000", served.url).replace("http://127.0.0.1:8001/v1", url),
                variables,
            )
            assert variables["result"].best.text.endswith("\n\nSo 102.")
            assert len(variables["result"].candidates) > 1
        variables["client"].close()
        variables["generator"].close()
