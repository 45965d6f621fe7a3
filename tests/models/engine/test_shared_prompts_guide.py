import pytest

from tests.support.models.checkpoints import reference_scores, save_classifier
from tests.support.models.decoders import FORKING
from tests.test_docs import DOCS, blocks


@pytest.mark.parametrize(
    ("family", "config", "backend"), [("qwen3", {}, "fused"), (*FORKING["qwen3.5"], "forked")]
)
def test_the_example_computes_its_prompt_once(tmp_path, family, config, backend):
    folder = save_classifier(tmp_path, family, num_hidden_layers=3, **config)
    (code,), found = blocks(DOCS / "guides" / "shared-prompts.md", "python"), {}
    exec(code.replace("Skywork/Skywork-Reward-V2-Qwen3-0.6B", str(folder)), found)
    result, pairs = found["result"], [(f"Summarize: {found['article']}", each) for each in found["summaries"]]
    assert found["backend"] == backend
    assert 0.25 < result.usage.computed_tokens / result.usage.tokens < 0.3
    assert result.scores == pytest.approx(reference_scores(folder, pairs), abs=1e-4)
