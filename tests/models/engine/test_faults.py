import pytest

from rewardserve.models.engine.faults import fault_from


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: unknown error",
        "CUDA error: hardware stack error",
        "CUDA error: invalid program counter",
        "CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error",
    ],
)
def test_a_dead_card_is_not_blamed_on_an_item(message):
    """Or else `on_error` would stand in for every score from then on, with the replica passing as healthy."""
    with pytest.raises(RuntimeError, match=message):
        fault_from(RuntimeError(message))


@pytest.mark.parametrize("message", ["CUDA error: invalid configuration argument", "unknown error"])
def test_other_errors_fail_only_the_item(message):
    assert fault_from(RuntimeError(message)).code == "model_fault"
