import numpy as np

from benchmarks.novelty import cost, detection
from benchmarks.novelty.samples import HELD_OUT, make_samples
from tests.support.models.checkpoints import save_classifier
from tests.support.models.novelty import rows, write_rows


def long_rows(numbers):
    return [{**row, "chosen": " ".join([row["chosen"], row["rejected"]] * 2)} for row in rows(numbers)]


def test_a_tie_counts_half_and_only_the_chosen_comparisons_count():
    unusual, usual = np.array([1.0, 3.0]), np.array([1.0, 2.0])
    assert detection.auroc(unusual, usual) == (0.5 + 0 + 1 + 1) / 4
    assert detection.auroc(unusual, usual, np.eye(2, dtype=bool)) == 0.75


def test_no_test_prompt_is_in_the_reference(tmp_path):
    samples = make_samples(write_rows(tmp_path / "rows.jsonl", long_rows(range(20))), [], 6, 500)
    tested = {each.group for examples in samples.tests.values() for each in examples}
    assert (len(tested), len(samples.reference)) == (6, 28)
    assert not tested & {each.group for each in samples.reference}
    for held_out, shuffled in zip(samples.tests[HELD_OUT], samples.tests["shuffled words"], strict=True):
        before, after = (each.pair["response"].split() for each in (held_out, shuffled))
        assert (before != after, sorted(before)) == (True, sorted(after))


def test_both_commands_run_on_a_tiny_model(tmp_path, capsys):
    model = ["--model", str(save_classifier(tmp_path / "model"))]
    files = [str(write_rows(tmp_path / f"{name}.jsonl", long_rows(range(30)))) for name in ("rows", "other")]
    detection.main([*files, *model, "--prompts", "6"])
    cost.main([*model, "--rounds", "1"])
    printed = capsys.readouterr().out
    assert [
        text for text in ("| other ", "| 20 ", "Paris, 40 times", "8.4 MFLOP") if text not in printed
    ] == []
