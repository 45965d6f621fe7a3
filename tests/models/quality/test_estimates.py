import math
from itertools import combinations

import numpy as np
import pytest

from rewardserve.models.quality.estimates import mean, paired_p_value, rank_correlation, share, student_t
from rewardserve.models.quality.selection import best_of, kl_of_best_of, sizes_to_draw


def interval(statistic, clusters=None):
    found = statistic.estimate(np.arange(len(statistic.terms)) if clusters is None else np.array(clusters))
    return found.low, found.high


@pytest.mark.parametrize(
    ("right", "rows", "published"),  # Newcombe (1998), table II, the score method.
    [
        (81, 263, (0.2553, 0.3662)),
        (15, 148, (0.0624, 0.1605)),
        (0, 20, (0, 0.1611)),
        (1, 29, (0.0061, 0.1718)),
    ],
)
def test_independent_rows_get_wilsons_interval(right, rows, published):
    assert interval(share([1] * right + [0] * (rows - right))) == pytest.approx(published, abs=1e-4)


def test_a_mean_gets_students_interval():
    reach = 2.776 * math.sqrt(2.5 / 5)
    assert interval(mean([1, 2, 3, 4, 5, np.nan])) == pytest.approx((3 - reach, 3 + reach), abs=1e-3)


def test_students_t_matches_the_tables():
    assert [*map(student_t, (1, 5, 10, 30, 120))] == pytest.approx(
        [12.706, 2.571, 2.228, 2.042, 1.980], abs=1e-3
    )


def test_copies_of_a_prompts_row_add_no_certainty():
    outcomes = [1] * 30 + [0] * 10
    copied = share(np.repeat(outcomes, 10))
    assert interval(copied, np.repeat(range(40), 10)) == pytest.approx(interval(share(outcomes)), abs=0.01)
    assert np.ptp(interval(copied)) < np.ptp(interval(share(outcomes))) / 3


def test_intervals_cover_the_truth_when_rows_share_prompts():
    random, clusters, covered = np.random.default_rng(0), np.repeat(range(30), 8), 0
    for _ in range(400):
        chances = random.beta(1.4, 0.6, 30)  # Their mean is 0.7.
        low, high = interval(share(random.random(240) < chances[clusters]), clusters)
        covered += low <= 0.7 <= high
    assert 0.92 <= covered / 400 <= 0.98


def test_one_prompt_gives_no_interval():
    assert interval(share([1, 0, 1]), [0, 0, 0]) == (None, None)


@pytest.mark.parametrize(("only_first", "only_second", "slack"), [(8, 1, 1e-12), (0, 0, 0), (20, 10, 0.01)])
def test_the_paired_test_is_mcnemars(only_first, only_second, slack):
    first = [1] * only_first + [0] * only_second + [1, 1, 0]
    second = [0] * only_first + [1] * only_second + [1, 1, 0]
    split = only_first + only_second
    exact = min(1, 2 * sum(math.comb(split, k) for k in range(only_second + 1)) / 2**split)
    found = paired_p_value(share(first), share(second), np.arange(len(first)))
    assert found == pytest.approx(exact, abs=slack)


def test_the_paired_test_swaps_whole_prompts():
    assert paired_p_value(share([1] * 12), share([0] * 12), np.repeat(range(3), 4)) == 2 / 8


def test_rank_correlation_shares_tied_ranks():
    # Ranks 1, 2.5, 2.5, 4 against 1, 2, 3, 4.
    found = rank_correlation(np.array([1.0, 5, 5, 9]), np.array([1.0, 2, 3, 40]))
    assert found == pytest.approx(4.5 / math.sqrt(4.5 * 5))


@pytest.mark.parametrize("n", range(1, 7))
def test_best_of_n_is_the_mean_over_every_draw(n):
    scores, worth = np.array([3.0, 1, 3, 2, 0, 2]), np.array([1.0, 5, 0, 7, 2, 4])
    draws = [list(draw) for draw in combinations(range(6), n)]
    expected = np.mean([worth[draw][scores[draw] == scores[draw].max()].mean() for draw in draws])
    assert best_of(n, scores, worth) == pytest.approx(expected)


def test_sizes_and_their_kl():
    assert sizes_to_draw([2, 4, 4, 9, 1]) == [1, 2, 3, 4]
    assert sizes_to_draw([100])[-4:] == [16, 32, 64, 100]
    assert [kl_of_best_of(1), kl_of_best_of(4)] == pytest.approx([0, 0.636294])
