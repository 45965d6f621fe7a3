import ast
import re
from pathlib import Path

import pytest

from tests.support.models.checkpoints import reference_scores, save_classifier

GUIDE = Path(__file__).parents[4] / "docs/guides/quantize.md"


def test_the_guides_example_prints_a_quantized_score(tmp_path, capsys):
    [code] = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    [exact] = reference_scores(
        save_classifier(tmp_path), [("Why is the sky blue?", "Air scatters blue light most.")]
    )
    exec(code.replace('"demo"', repr(str(tmp_path))), {})
    [score] = ast.literal_eval(capsys.readouterr().out.splitlines()[0])
    assert score == pytest.approx(exact, abs=0.1)
    assert score != pytest.approx(exact, abs=1e-5)
