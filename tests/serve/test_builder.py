"""What the builder decides, with no cluster."""

import json
from types import SimpleNamespace

import pytest

from rewardserve.models import LoadError
from rewardserve.models.catalog import Catalog
from rewardserve.serve.builder import build, read_arguments
from rewardserve.serve.config.scaling import Replicas, Scaling
from rewardserve.serve.deployments.autoscaling import FollowTokens, autoscaling_stats
from rewardserve.serve.deployments.front_end import _with_key
from rewardserve.serve.deployments.spec import DeploymentSpec
from rewardserve.serve.errors import StartError

ABSENT = {"name": "big", "path": "/only/on/the/workers"}


def test_it_builds_with_neither_checkpoint_nor_gpu_and_keeps_no_key(monkeypatch):
    monkeypatch.setenv("REWARDSERVE_API_KEY", "hush")
    ingress = build({"models": [ABSENT], "cpus": 4, "gpus": 0.5, "drain_seconds": 90})._bound_deployment
    spec, settings, *_ = ingress.init_args
    assert ingress.ray_actor_options == {"num_cpus": 4, "num_gpus": 0.5}
    assert ingress._deployment_config.graceful_shutdown_timeout_s == 90
    assert (spec._models()["big"].engine.device, settings.threads) == ("cuda", 4)

    assert (settings.service.api_key, _with_key(settings).api_key) == (None, "hush")
    monkeypatch.delenv("REWARDSERVE_API_KEY")
    with pytest.raises(StartError, match="not on this node"):
        _with_key(settings)


def test_the_admin_key_comes_from_the_node_and_a_reload_reads_the_file_again(monkeypatch, tmp_path):
    monkeypatch.setenv("REWARDSERVE_ADMIN_KEY", "hush")
    (file := tmp_path / "models.yaml").write_text(json.dumps({"models": [ABSENT]}))
    _, settings, *_ = build({"config": str(file), "server": {"max_pairs": 5}})._bound_deployment.init_args
    assert (settings.service.admin_key, _with_key(settings).admin_key) == (None, "hush")
    file.write_text(json.dumps({"models": [{"path": "new"}], "server": {"max_pairs": 6}}))
    assert settings.source.read() == Catalog([{"path": "new"}], None, {"max_pairs": 5})
    monkeypatch.delenv("REWARDSERVE_ADMIN_KEY")
    with pytest.raises(StartError, match="REWARDSERVE_ADMIN_KEY was set"):
        _with_key(settings)


def test_front_ends_hold_no_gpu_and_fit_beside_the_engines_on_the_same_cpus():
    ingress = build(
        {"models": [ABSENT], "cpus": 4, "gpus": 1, "replicas": 2, "front_ends": 3}
    )._bound_deployment
    engine = ingress.init_args[-1]["engine"]._bound_deployment
    assert [(each.num_replicas, each.ray_actor_options["num_gpus"]) for each in (ingress, engine)] == [
        (6, 0),
        (2, 1),
    ]
    assert 6 * ingress.ray_actor_options["num_cpus"] + engine.ray_actor_options["num_cpus"] == pytest.approx(
        4
    )


def test_arguments_may_be_strings_from_the_command_line(tmp_path):
    (tmp_path / "models.yaml").write_text(json.dumps({"models": [ABSENT], "server": {"max_pairs": 5}}))
    args = {"config": str(tmp_path / "models.yaml"), "replicas": '{"min": 1, "max": 3}', "gpus": "0.5"}
    assert read_arguments(args) == (
        Catalog([ABSENT], None, {"max_pairs": 5}),
        Scaling(replicas=Replicas(min=1, max=3), gpus=0.5),
    )


@pytest.mark.parametrize(
    ("args", "named"),
    [
        ({"replica": 2}, "did you mean 'replicas'"),
        ({"api_key": "hush"}, "unknown argument 'api_key'"),
        ({"replicas": 0}, "replicas must be"),
        ({"replicas": {"min": 3, "max": 2}}, "max must be at least min"),
        ({"replicas": {"min": 1}}, "needs the setting max"),
        ({"front_ends": -1}, "front_ends must be a whole number from 0"),
        ({"direct_port": 70000}, "direct_port must be"),
        ({"cpus": 0}, "cpus must be a number above 0"),
        ({"gpus": 1.5}, "gpus must be a whole number or a fraction"),
        ({"drain_seconds": "soon"}, "drain_seconds must be"),
        ({"model": "demo"}, "give one of"),
        ({"server": {"max_pair": 1}}, "max_pairs"),
        ({"models": [{**ABSENT, "dtpye": "float32"}]}, "dtpye"),
        ({"models": [{**ABSENT, "device": "cuda"}], "gpus": 0}, "gpus is 0, but"),
    ],
)
def test_a_mistake_is_named(args, named):
    with pytest.raises(LoadError, match=named):
        build({"models": [ABSENT], **args})


@pytest.mark.parametrize(
    ("keys", "has_gpus", "gpus"),
    [({}, False, 0), ({}, True, 1), ({"device": "cpu"}, True, 0), ({"gpus": 2}, False, 2)],
)
def test_by_default_a_replica_gets_the_gpus_that_its_models_need(keys, has_gpus, gpus):
    assert DeploymentSpec.outline(Catalog([{**ABSENT, **keys}]), None, has_gpus).gpus == gpus


@pytest.mark.parametrize(
    ("replicas", "wanted"),
    [
        ([], 7),
        ([(0, 99), (0, 99)], 0),
        ([(100, 99), (100, 99)], 2),
        ([(450, 99), (0, 99)], 5),
        ([(30, 1)], 2),
        ([(30, 1), (300, 1)], 5),
    ],
)
def test_the_policy_follows_tokens_and_refusals(replicas, wanted):
    """Each replica has its backlog, and the seconds since it last refused work."""
    metrics = {}
    for number, state in enumerate(replicas):
        for name, value in autoscaling_stats(*state).items():
            metrics.setdefault(name, {})[number] = value
    context = SimpleNamespace(aggregated_metrics=metrics, target_num_replicas=7)
    assert FollowTokens(target=100)(context)[0] == wanted


@pytest.mark.parametrize(
    ("front_ends", "replicas"),
    [([(30, 99)] * 3, 1), ([(40, 99)] * 3, 2), ([(0, 1)] * 3, 2), ([(0, 99)] * 6, 0)],
)
def test_front_ends_scale_by_whole_replicas(front_ends, replicas):
    stats = [autoscaling_stats(*state) for state in front_ends]
    metrics = {name: {at: each[name] for at, each in enumerate(stats)} for name in stats[0]}
    assert FollowTokens(100, processes=3)(SimpleNamespace(aggregated_metrics=metrics))[0] == 3 * replicas
