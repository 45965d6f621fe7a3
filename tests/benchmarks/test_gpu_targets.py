"""The measures of the engine's targets, on a CPU with a tiny model. No speed is asserted."""

import shutil

import pytest

from benchmarks.gpu.targets.__main__ import main
from benchmarks.gpu.targets.setting import Setting


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")
def test_every_measure_runs_and_finds_nothing_wrong(capsys):
    main(["--device", "cpu", "--dtype", "float32", "--shapes", "tiny", "--lengths", "2100"])
    printed = capsys.readouterr().out
    for expected in (
        "native attend",
        "ours, torch's flash attention",
        "bits are the same",
        "| w8a8",
        "| split",
    ):
        assert expected in printed
    assert "FAILED" not in printed


@pytest.mark.parametrize(("measured", "verdict"), [(0.79, "MISSED"), (0.8, "met")])
def test_a_figure_is_held_to_its_target_only_on_a_gpu(monkeypatch, measured, verdict):
    setting = Setting("tiny", None, [], 1)
    monkeypatch.setattr(Setting, "on_gpu", True)
    assert setting.against(measured, 0.8)[1:] == ["0.80", verdict]
    monkeypatch.setattr(Setting, "on_gpu", False)
    assert setting.against(measured, 0.8)[1:] == ["", ""]
