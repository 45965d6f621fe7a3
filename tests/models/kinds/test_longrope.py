"""Under longrope a state depends on its input's whole length, so no kind may read it from another input."""

import pytest

from rewardserve.models import load
from tests.support.models.checkpoints import save_classifier
from tests.support.models.decoders import long_rope
from tests.support.models.process_models import save_trl_prm, trl_scores

CONFIG = {"hidden_size": 128, "head_dim": 32, **long_rope(100)}
LONG = "and so on " * 40


def test_a_steps_value_is_not_carried_from_a_short_solution_to_a_long_one(tmp_path):
    folder, first_values = save_trl_prm(tmp_path, "phi3", **CONFIG), []
    with load(folder) as model:
        for steps in (["add them", "4"], ["add them", LONG]):
            values = model.score([{"prompt": "2 + 2", "steps": steps}]).details[0]["step_scores"]
            assert values == pytest.approx(trl_scores(folder, "2 + 2", steps), abs=1e-4)
            first_values.append(values[0])
    assert abs(first_values[0] - first_values[1]) > 1e-3


def test_an_early_turn_is_not_read_from_a_long_conversation(tmp_path):
    roles = ("user", "assistant", "user", "assistant")
    turns = [
        {"role": role, "content": text} for role, text in zip(roles, ("hi", "yes", LONG, "no"), strict=True)
    ]
    with load(save_classifier(tmp_path, "phi3", **CONFIG)) as model:
        together = model.score([{"prompt": turns[:1], "response": turns[1:]}], per_turn=True)
        apart = model.score([{"prompt": turns[:1], "response": turns[1:end]} for end in (2, 4)])
    assert together.details[0]["turn_scores"] == pytest.approx(apart.scores, abs=1e-4)
