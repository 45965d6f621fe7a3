import pytest

from tests.support.models.checkpoints import reference_scores, save_classifier
from tests.test_docs import DOCS, blocks


def test_the_example_runs_in_pieces_and_computes_each_token_once(tmp_path):
    folder = save_classifier(tmp_path, "qwen3", max_position_embeddings=8192)
    (code,), found = blocks(DOCS / "guides" / "long-inputs.md", "python"), {}
    exec(code.replace("Skywork/Skywork-Reward-V2-Qwen3-0.6B", str(folder)), found)
    result, pairs = found["result"], [("Prove that 7 is prime.", found["rollout"])]
    assert 3 * 256 < result.usage.computed_tokens <= result.usage.tokens
    assert result.scores == pytest.approx(reference_scores(folder, pairs), abs=1e-4)
