import numpy as np
import pytest

from rewardserve.clients import ScoreReply, best_of_n, group_advantages

FAILED = {"error": {"code": "too_long", "message": "why"}}


def reply_of(scores, failed=()):
    details = [FAILED if index in failed else {} for index in range(len(scores))]
    usage = {"tokens": 0, "computed_tokens": 0}
    return ScoreReply(model="m", fingerprint="f", usage=usage, scores=scores, details=details)


def test_advantages_follow_their_definitions():
    table = np.random.default_rng(0).normal(3, 2, (5, 4))
    centered = table - table.mean(1, keepdims=True)
    expected = {
        "standardize": centered / (table.std(1, ddof=1, keepdims=True) + 1e-4),
        "center": centered,
        "leave_one_out": table - (table.sum(1, keepdims=True) - table) / 3,
    }
    for method, values in expected.items():
        assert group_advantages(table.ravel(), 4, method=method) == pytest.approx(values.ravel())
        interleaved = group_advantages(table.T.ravel(), np.tile(np.arange(5), 4), method=method)
        assert interleaved == pytest.approx(values.T.ravel())


def test_missing_scores_and_groups_without_spread_give_no_signal():
    scores = [1, None, 3, 0.1, 0.1, 0.1, None, None, 7]
    assert group_advantages(scores, 3, method="center") == [-1, None, 1, 0, 0, 0, None, None, 0]
    assert group_advantages(scores, 3, epsilon=0)[3:6] == [0, 0, 0]


def test_best_of_n_takes_prompts_as_labels_and_the_first_of_equals():
    a, b = ([{"role": "user", "content": text}] for text in "ab")
    assert best_of_n([1, 5, 2, 5, None], [a, b, list(a), b, "c"]) == [2, 1, None]


def test_a_stand_in_is_never_the_best():
    assert best_of_n(reply_of([-3, 0, -2], failed=[1]), 3) == [2]


@pytest.mark.parametrize(
    ("scores", "groups", "message"),
    [([1, 2, 3], 2, "groups of 2"), ([1, 2], ["a"], "1 group labels"), ([1, np.nan], 2, "score 1 is nan")],
)
def test_scores_that_do_not_fit_their_groups_are_refused(scores, groups, message):
    for helper in (group_advantages, best_of_n):
        with pytest.raises(ValueError, match=message):
            helper(scores, groups)


def test_a_missing_score_becomes_only_what_the_caller_names():
    assert reply_of([0.1, 2]).to_numpy().tolist() == [0.1, 2]
    reply = reply_of([0.5, None], failed=[1])
    for convert in (reply.to_numpy, reply.to_torch):
        with pytest.raises(ValueError, match="item 1 has no score"):
            convert()
    assert reply.to_numpy(missing=0).tolist() == [0.5, 0]
    np.testing.assert_equal(reply.to_numpy(missing=np.nan), [0.5, np.nan])
