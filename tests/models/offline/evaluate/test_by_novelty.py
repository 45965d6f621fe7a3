from rewardserve.models.offline.target import Scored
from tests.support.models.scorers import Scorer, evaluated


def spelt(text):
    """Reads a score, and then any novelties of members."""
    score, *novelties = map(float, text.split())
    return Scored(
        score, {"member_details": {str(at): {"novelty": each} for at, each in enumerate(novelties)}}
    )


def test_a_row_falls_in_the_range_of_its_most_unusual_response():
    sides = [
        ("1 .1", "0 .4"),
        ("1 0", "0 .2"),
        ("1 .1", "0 .5"),
        ("0 1", "1 .1"),
        ("1 .1 .96", "0 0"),
        ("1", "0"),
    ]
    (model,) = evaluated([{"chosen": a, "rejected": b} for a, b in sides], Scorer(spelt)).models
    assert [
        (each.low, each.high, each.rows, each.accuracy.value, each.chance) for each in model.by_novelty
    ] == [
        (0, 0.5, 2, 1, 0.5),
        (0.5, 0.8, 1, 1, 0.5),
        (0.95, 1, 2, 0.5, 0.5),
    ]


def test_a_model_without_novelty_has_no_ranges():
    assert evaluated([{"chosen": "1", "rejected": "0"}]).models[0].by_novelty == []


def test_solutions_in_steps_go_by_the_whole_solution():
    def last_step(text):
        return spelt(text.strip().split("\n")[-1])

    given = [{"steps": ["1 1", "1 .1"], "first_error": -1}, {"steps": ["1 0", "1 .9"], "first_error": 1}]
    (model,) = evaluated(given, Scorer(last_step), step_threshold=0.5).models
    assert [(each.low, each.accuracy.value) for each in model.by_novelty] == [(0, 1), (0.8, 0)]
