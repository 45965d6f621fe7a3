import pytest

from rewardserve.models import LoadError, load, loading
from rewardserve.models.settings import ModelSettings
from rewardserve.serve.plan import Plan, _gpus
from rewardserve.serve.settings import Catalog


def test_a_plan_loads_the_same_model_as_load_does(other_folder):
    plan = Plan.settle(Catalog([{"name": "a", "path": str(other_folder), "device": "cpu"}]))
    (planned,) = plan.load()
    with planned, load(other_folder, device="cpu") as direct:
        assert (planned.name, planned.fingerprint, plan.gpus) == ("a", direct.fingerprint, 0)


@pytest.mark.parametrize(
    ("second", "default", "named"),
    [
        ({"name": "a"}, None, "two models are named 'a'"),
        ({"name": "b"}, "c", "default is 'c'"),
        ({"name": "b", "dtpye": "float32"}, None, r"models\[1\].*dtpye"),
        ({"name": "b", "path": "/no/such/folder"}, None, "model b.*/no/such/folder"),
    ],
)
def test_a_bad_catalog_names_the_place(other_folder, second, default, named):
    first = {"name": "a", "path": str(other_folder)}
    with pytest.raises(LoadError, match=named):
        Plan.settle(Catalog([first, {**first, **second}], default))


def test_an_unforeseen_failure_to_load_names_the_model(other_folder, monkeypatch):
    plan = Plan.settle(Catalog([{"name": "a", "path": str(other_folder)}]))
    monkeypatch.setattr(loading, "build", lambda *arguments: bytearray(2**62))
    with pytest.raises(LoadError, match="cannot load a: MemoryError"):
        plan.load()


@pytest.mark.parametrize(("device", "gpus", "asked"), [("cpu", 1, 0), ("cuda", 2, 2), ("cuda:1", 1, 2)])
def test_ray_is_asked_for_every_card_that_a_model_addresses(device, gpus, asked):
    assert _gpus(ModelSettings.parse({"path": "demo", "device": device, "gpus": gpus})) == asked
