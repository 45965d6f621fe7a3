"""The clock is replaced, so that these tests decide which side is faster."""

import pytest

from rewardserve.models import load
from rewardserve.models.engine.weights import trial
from tests.support.models.checkpoints import save_classifier


def notes_if_quantized_takes(monkeypatch, seconds, folder, quantization):
    calls = []

    def clock(projection, inputs):
        calls.append(projection(inputs).shape)
        return 1.0 if len(calls) % 2 else seconds  # The unquantized side goes first.

    monkeypatch.setattr(trial, "_seconds", clock)
    with load(folder, quantization=quantization, dtype="float32") as model:
        notes = [note for note in model.describe()["engine"]["notes"] if "slower than" in note]
    assert calls[::2] == calls[1::2]
    return notes, calls


@pytest.mark.parametrize("quantization", ["int8", "nf4", "int8-weights", "w8a8"])
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_the_start_says_when_a_quantization_is_slower(tmp_path, monkeypatch, caplog, family, quantization):
    [note], _ = notes_if_quantized_takes(monkeypatch, 2.0, save_classifier(tmp_path, family), quantization)
    assert note.startswith(f"{quantization} is slower than float32")
    assert "0.50 times" in note
    assert [record.levelname for record in caplog.records if record.message == note] == ["WARNING"]


def test_it_says_nothing_of_a_faster_one_and_times_no_unquantized_model(tmp_path, monkeypatch):
    folder = save_classifier(tmp_path)
    notes, calls = notes_if_quantized_takes(monkeypatch, 0.9, folder, "w8a8")
    assert (notes, {shape[1] for shape in calls}) == ([], {64, 256})  # Gate and up are timed as one.
    assert notes_if_quantized_takes(monkeypatch, 2.0, folder, "none") == ([], [])
