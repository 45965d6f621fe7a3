"""What the chart renders."""

import json
import shutil

import pytest
import yaml

from tests.support.deploy.chart import (
    CHART,
    EXAMPLES,
    MODEL,
    MODES,
    HelmError,
    Release,
    container,
    environment,
    helm,
    placed,
)

CLAIM = {"persistentVolumeClaim": {"claimName": "claim"}}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("example", [None, *EXAMPLES])
def test_lint_passes(example, mode):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, example=example, values={"mode": mode})


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"replica": 2}, "replica"),
        ({"perReplica": {"gpu": 1}}, "gpu"),
        ({"perReplica": {"gpus": 1.5}}, "/perReplica/gpus"),
        ({"perReplica": {"frontEnds": "many"}}, "/perReplica/frontEnds"),
        ({"perReplica": {"frontEnds": 65}}, "/perReplica/frontEnds"),
        ({"replicas": 2, "perReplica": {"gpus": 0.5, "frontEnds": 51}}, "would hold 102 front ends"),
        ({"models": [placed("a", 0)], "perReplica": {"frontEnds": 2}}, "can be at most 1"),
        ({"autoscaling": {"targetQueuedTokens": 5}}, "maxReplicas"),
        ({"volumes": {"cache": {"persistentVolumeClam": {}}}}, "persistentVolumeClam"),
        ({"worker": {"tolerations": [{"efect": "NoSchedule"}]}}, "efect"),
        ({"server": {"max_pair": 5}}, "max_pair"),
        ({"server": {"max_pairs": "many"}}, "/server/max_pairs"),
        ({"models": []}, "/models"),
        ({"models": [{"name": "pathless"}]}, "path"),
        ({"models": [{**MODEL, "quantisation": "int8"}]}, "quantisation"),
        ({"models": [{**MODEL, "quantization": "int4"}]}, "/models/0/quantization"),
        ({"models": [{**MODEL, "revision": 1234567}]}, "/models/0/revision"),
        ({"models": [{**MODEL, "kind": "scaler"}]}, "/models/0/kind"),
        ({"models": [{**MODEL, "kind": "scalar", "beta": 0.1}]}, "beta"),
        ({"models": [{**MODEL, "defaults": {"truncate": "error"}}]}, "truncate"),
        ({"models": [{**MODEL, "transforms": [{"clip": {"maximum": 1}}]}]}, "maximum"),
        ({"models": [{**MODEL, "placement": {"replicas": 2}}]}, "gpus"),
        (
            {"models": [{"name": "h", "kind": "hybrid", "components": [{"model": "h", "wieght": 1}]}]},
            "wieght",
        ),
        ({"models": [MODEL, MODEL]}, "two models are named helpful"),
        ({"models": [MODEL], "default": "helpfull"}, "no model is named helpfull"),
        ({"models": [MODEL, {"name": "e", "kind": "ensemble", "members": ["x"]}]}, "no model is named x"),
        ({"models": [{**MODEL, "device": "cuda"}]}, "needs 1 GPU"),
        ({"models": [{**MODEL, "gpus": 2}], "perReplica": {"gpus": 1}}, "needs 2 GPU"),
        ({"models": [{"path": "/checkpoints/mine"}]}, "volumes.checkpoints"),
        ({"models": [placed("a", 1)], "perReplica": {"gpus": 1}}, "would lie idle"),
        ({"replicas": 3, "autoscaling": {"maxReplicas": 2}}, "below replicas"),
        ({"mode": "Deployment", "perReplica": {"gpus": 0.5}}, "must be whole"),
        ({"ingress": {"enabled": True, "host": "example.com"}}, "with no key"),
        ({"service": {"type": "LoadBalancer"}}, "with no key"),
        ({"ingress": {"enabled": True}, "allowAnonymous": True}, "ingress.host"),
    ],
)
def test_a_mistake_is_refused_by_name(values, named):
    with pytest.raises(HelmError, match=named):
        Release(**values)


@pytest.mark.parametrize(
    "values",
    [
        {"apiKey": "plain"},
        {"adminKey": "plain"},
        {"pod": {"env": [{"name": "REWARDSERVE_ADMIN_KEY", "value": "plain"}]}},
        {"hubToken": {"value": "plain"}},
        {"server": {"api_key": "plain"}},
        {"pod": {"env": [{"name": "HF_TOKEN", "value": "plain"}]}},
        {"pod": {"env": [{"name": "REWARDSERVE_API_KEY", "value": "plain"}]}},
        {
            "models": [{**MODEL, "api_key_env": "JUDGE"}],
            "pod": {"env": [{"name": "JUDGE", "value": "plain"}]},
        },
    ],
)
def test_a_secret_cannot_be_given_as_a_value(values):
    with pytest.raises(HelmError, match=r"specifications of the schema|from a Secret"):
        Release(**values)


@pytest.mark.parametrize("mode", MODES)
def test_secrets_reach_pods_only_by_reference(mode):
    release = Release(mode=mode, apiKey={"secretName": "mine"}, hubToken={"secretName": "hub", "key": "read"})
    assert not release.all("Secret")
    for pod in release.pods:
        assert environment(pod)["REWARDSERVE_API_KEY"] == {"secretKeyRef": {"name": "mine", "key": "api-key"}}
    assert environment(release.pods[-1])["HF_TOKEN"] == {"secretKeyRef": {"name": "hub", "key": "read"}}
    assert "HF_TOKEN" not in environment(release.one("Pod"))


@pytest.mark.parametrize("mode", MODES)
def test_the_admin_key_reaches_the_servers_pods_only_if_it_is_set(mode):
    for pod in Release(mode=mode).pods:
        assert "REWARDSERVE_ADMIN_KEY" not in environment(pod)
    release = Release(mode=mode, adminKey={"secretName": "mine"})
    for pod in release.pods:
        assert environment(pod)["REWARDSERVE_ADMIN_KEY"] == {
            "secretKeyRef": {"name": "mine", "key": "admin-key"}
        }
    assert "REWARDSERVE_ADMIN_KEY" not in environment(release.one("Pod"))


@pytest.fixture(scope="module")
def before():
    return {mode: Release(mode=mode, models=[MODEL]) for mode in MODES}


def hashes(release):
    return {pod["metadata"]["annotations"]["rewardserve/settings-hash"] for pod in release.pods}


@pytest.mark.parametrize(
    ("mode", "change"),
    [
        *((mode, {"models": [{**MODEL, "revision": "b" * 40}]}) for mode in MODES),
        *((mode, {"server": {"max_pairs": 5}}) for mode in MODES),
        *((mode, {"perReplica": {"frontEnds": 2}}) for mode in MODES),
        *((mode, {"restartToken": "1"}) for mode in MODES),
        ("RayService", {"models": [{**MODEL, "transforms": ["sigmoid"]}]}),
        ("RayService", {"models": [{**MODEL, "defaults": {"truncation": "response_end"}}]}),
        ("RayService", {"default": "helpful"}),
        # KubeRay would not apply these to the running cluster.
        ("RayService", {"replicas": 2}),
        ("RayService", {"autoscaling": {"maxReplicas": 2}}),
        ("RayService", {"worker": {"tolerations": [{"operator": "Exists"}]}}),
        ("RayService", {"service": {"port": 80}}),
    ],
)
def test_the_hash_changes(before, mode, change):
    assert hashes(Release(mode=mode, **{"models": [MODEL], **change})).isdisjoint(hashes(before[mode]))


@pytest.mark.parametrize("mode", MODES)
def test_other_changes_leave_the_pods_alone(before, mode, tmp_path):
    newer = shutil.copytree(CHART, tmp_path / "rewardserve")
    description = yaml.safe_load((newer / "Chart.yaml").read_text())
    (newer / "Chart.yaml").write_text(yaml.safe_dump({**description, "version": "9.9.9"}))
    after = Release(
        chart=newer,
        mode=mode,
        models=[dict(reversed(MODEL.items()))],
        allowAnonymous=True,
        ingress={"enabled": True, "host": "example.com"},
        monitoring={"serviceMonitor": True, "alerts": True, "dashboard": True},
        networkPolicy={"enabled": False},
        disruptionBudget={"enabled": False},
        test={"model": "helpful"},
    )
    assert after.one(mode)["spec"] == before[mode].one(mode)["spec"]


def test_recreate_renames_the_service_for_a_new_image_too():
    old, same, new = (
        Release(upgradeStrategy="Recreate", image={"tag": tag}).one("RayService") for tag in "aab"
    )
    assert old["metadata"]["name"] == same["metadata"]["name"] != new["metadata"]["name"]


def test_an_old_pod_cannot_mount_new_settings(before):
    old, new = before["Deployment"], Release(mode="Deployment")
    assert old.one("ConfigMap")["metadata"]["name"] != new.one("ConfigMap")["metadata"]["name"]
    assert {"name": "config", "configMap": {"name": new.one("ConfigMap")["metadata"]["name"]}} in new.pods[0][
        "spec"
    ]["volumes"]


@pytest.mark.parametrize(
    ("values", "gpu_count", "pods", "cores"),
    [
        ({"replicas": 3}, 0, (3, 3), 2),
        ({"replicas": 2, "autoscaling": {"maxReplicas": 5}, "perReplica": {"gpus": 1}}, 1, (2, 5), 2),
        ({"replicas": 3, "perReplica": {"gpus": 2}}, 2, (3, 3), 2),
        ({"replicas": 3, "autoscaling": {"maxReplicas": 8}, "perReplica": {"gpus": 0.5}}, 1, (2, 4), 4),
        ({"replicas": 3, "perReplica": {"gpus": 0.6}}, 1, (3, 3), 2),
        ({"replicas": 10, "perReplica": {"gpus": 0.1}}, 1, (1, 1), 20),
        ({"replicas": 1, "perReplica": {"gpus": 0.1}}, 1, (1, 1), 2),
        # The replica that answers HTTP rides on a GPU pod.
        ({"models": [placed("a", 0.5), placed("b", 0.5)]}, 1, (1, 1), 6),
        ({"models": [placed("a", 0.4, 2), placed("b", 0.6, 2)]}, 1, (2, 4), 6),
        ({"models": [MODEL, placed("a", 0, 2)]}, 0, (3, 3), 2),
    ],
)
def test_pods_follow_from_replicas(values, gpu_count, pods, cores):
    release = Release(**values)
    workers, worker = release.workers, container(release.pods[-1])
    assert (workers["minReplicas"], workers["maxReplicas"]) == pods
    assert release.cluster.get("enableInTreeAutoscaling", False) == (pods[0] != pods[1])
    assert release.pods[0]["spec"]["automountServiceAccountToken"] == (pods[0] != pods[1])
    assert worker["resources"]["limits"].get("nvidia.com/gpu", 0) == gpu_count
    assert worker["resources"]["requests"]["cpu"] == f"{cores}500m"
    assert workers["rayStartParams"]["num-cpus"] == str(cores)
    assert worker["image"].endswith("-cuda" if gpu_count else "-cpu")


@pytest.mark.parametrize(
    ("values", "each_replica", "each_pod", "memory"),
    [
        ({}, 0, None, "6Gi"),
        ({"replicas": 3}, 1, 1, "7Gi"),
        ({"replicas": 3, "perReplica": {"frontEnds": 0}}, 0, None, "6Gi"),
        ({"autoscaling": {"maxReplicas": 3}, "perReplica": {"frontEnds": 2}}, 2, 2, "8Gi"),
        ({"replicas": 2, "perReplica": {"gpus": 1, "cpus": 4}}, 3, 3, "9Gi"),
        # Nine front ends on two pods, and then the six of a pod that autoscaling has filled.
        ({"replicas": 3, "perReplica": {"gpus": 0.5, "cpus": 4}}, 3, 5, "15Gi"),
        ({"autoscaling": {"maxReplicas": 3}, "perReplica": {"gpus": 0.5, "cpus": 4}}, 3, 6, "16Gi"),
        ({"models": [placed("a", 1, 3)], "perReplica": {"cpus": 4}}, 12, 4, "14Gi"),
        # Four for each would be more than Serve puts on a node.
        ({"replicas": 50, "perReplica": {"gpus": 0.02, "cpus": 8}}, 2, 100, "302Gi"),
        # Values from before the setting existed, as `helm upgrade --reuse-values` passes them.
        ({"replicas": 2, "perReplica": {"frontEnds": None}}, 1, 1, "7Gi"),
        ({"replicas": 2, "worker": {"resources": {"limits": {"memory": "5Gi"}}}}, 1, 1, "5Gi"),
    ],
)
def test_front_ends_are_spread_over_the_pods_and_given_memory(values, each_replica, each_pod, memory):
    release = Release(**values)
    assert (release.args["front_ends"], release.args.get("front_ends_per_node")) == (each_replica, each_pod)
    resources = container(release.pods[-1])["resources"]
    assert resources["requests"]["memory"] == resources["limits"]["memory"] == memory


def test_the_plain_pod_holds_every_replica():
    models = [MODEL, placed("a", 0.6, 2), placed("b", 0.4), placed("c", 2)]
    release = Release(mode="Deployment", models=models, replicas=2, perReplica={"gpus": 1})
    assert "--front-ends=3" in container(release.pods[0])["args"]
    assert container(release.pods[0])["resources"]["limits"] == {"nvidia.com/gpu": 6, "memory": "32Gi"}
    assert not release.all("RayService")


@pytest.mark.parametrize("mode", MODES)
def test_only_the_scoring_port_is_exposed(mode):
    trainers = {"namespaceSelector": {"matchLabels": {"team": "rl"}}}
    values = {"service": {"type": "LoadBalancer", "port": 80}, "networkPolicy": {"clients": [trainers]}}
    release = Release("ensemble-autoscaling", mode=mode, **values)
    assert release.service["spec"]["ports"] == [{"name": "serve", "port": 80, "targetPort": 8000}]
    (route,) = release.one("Ingress")["spec"]["rules"][0]["http"]["paths"]
    assert route["backend"]["service"] == {
        "name": release.service["metadata"]["name"],
        "port": {"name": "serve"},
    }

    policy = release.one("NetworkPolicy")["spec"]
    assert all(selects(policy["podSelector"], pod) for pod in release.pods)
    scoring, *others = policy["ingress"]
    assert scoring["ports"] == [{"port": 8000, "protocol": "TCP"}]
    assert scoring["from"][0] == trainers
    assert selects(scoring["from"][1]["podSelector"], release.one("Pod"))
    assert not selects(policy["podSelector"], release.one("Pod"))
    if mode == "Deployment":
        assert not others
        return
    own, operator = others
    assert own == {"from": [{"podSelector": policy["podSelector"]}]}
    assert operator["ports"] == [{"port": 8265, "protocol": "TCP"}]
    assert operator["from"][0]["podSelector"]["matchLabels"] == {
        "app.kubernetes.io/component": "kuberay-operator"
    }
    assert {"serviceType", "headService", "enableIngress"}.isdisjoint(release.cluster["headGroupSpec"])
    assert release.cluster["authOptions"] == {"mode": "token"}


def selects(selector, pod):
    return selector["matchLabels"].items() <= pod["metadata"]["labels"].items()


def test_ray_reports_to_nobody(before):
    release = before["RayService"]
    assert release.one("ConfigMap")["data"] == {"ray_bootstrap_config.yaml": "{}"}
    for pod in release.pods:
        assert environment(pod)["RAY_USAGE_STATS_ENABLED"] == "0"
        paths = [mount["mountPath"] for mount in container(pod)["volumeMounts"]]
        assert environment(pod)["HOME"] + "/ray_bootstrap_config.yaml" in paths


@pytest.mark.parametrize("mode", MODES)
def test_no_model_can_hold_up_a_liveness_or_readiness_probe(before, mode):
    for pod in before[mode].pods:
        for probe in ("livenessProbe", "readinessProbe"):
            assert container(pod)[probe]["httpGet"]["path"] in ("/-/healthz", "/api/healthz")


def test_everything_waits_for_the_drain():
    release = Release("ensemble-autoscaling", drainSeconds=900)
    assert release.args["drain_seconds"] == 900
    assert release.one("RayService")["spec"]["rayClusterDeletionDelaySeconds"] == 900
    assert environment(release.pods[-1])["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] == "900"
    assert release.pods[-1]["spec"]["terminationGracePeriodSeconds"] > 900
    assert (
        release.one("Ingress")["metadata"]["annotations"]["nginx.ingress.kubernetes.io/proxy-read-timeout"]
        == "900"
    )


def test_volumes_go_where_they_are_needed():
    release = Release(volumes=dict.fromkeys(("cache", "checkpoints", "rules", "state"), CLAIM))
    head, worker = (
        {mount["mountPath"]: mount.get("readOnly") for mount in container(pod)["volumeMounts"]}
        for pod in release.pods
    )
    assert {"/cache": False, "/checkpoints": True, "/rules": True}.items() <= worker.items()
    assert head["/state"] is False
    assert "/checkpoints" not in head
    assert "/state" not in worker
    assert release.args["server"] == {"state_dir": "/state"}
    assert environment(release.pods[-1])["PYTHONPATH"] == "/rules"


def test_the_budgets_keep_the_head_and_all_workers_but_one():
    release = Release(replicas=4)
    for pod, floor in zip(release.pods, [1, 3], strict=True):
        budgets = [each["spec"] for each in release.all("PodDisruptionBudget")]
        assert [each["minAvailable"] for each in budgets if selects(each["selector"], pod)] == [floor]


def test_monitoring_ships_the_alerts_and_the_dashboard_unchanged():
    release = Release("ensemble-autoscaling", monitoring={"labels": {"release": "prometheus"}})
    rules, monitor = release.one("PrometheusRule"), release.one("ServiceMonitor")
    assert rules["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    (board,) = [
        each for each in release.all("ConfigMap") if "grafana_dashboard" in each["metadata"]["labels"]
    ]
    assert json.loads(board["data"]["rewardserve.json"]) == json.loads(
        (CHART / "files/dashboard.json").read_text()
    )
    assert rules["metadata"]["labels"]["release"] == monitor["metadata"]["labels"]["release"] == "prometheus"
    assert selects(monitor["spec"]["selector"], release.service)
    assert monitor["spec"]["endpoints"][0]["authorization"] == {
        "credentials": {"name": "rewardserve", "key": "api-key"}
    }
