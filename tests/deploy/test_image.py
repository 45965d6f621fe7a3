"""The image's pins and the Compose file. No image is built."""

import json
import re
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.deploy.chart import CHART
from tests.support.deploy.tools import tool

DEPLOY = CHART.parents[1]
LINES = [line for file in (DEPLOY / "requirements").iterdir() for line in file.read_text().splitlines()[1:]]


def pins():
    return dict(line.split("==") for line in LINES)


def test_every_line_is_a_plain_pin():
    assert LINES
    assert [line for line in LINES if not re.fullmatch(r"[a-z0-9-]+==[0-9a-z.]+", line)] == []


def test_the_pins_satisfy_the_project():
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]
    extras = [
        project["optional-dependencies"][name]
        for name in ("constraints", "math", "parquet", "schema", "vision")
    ]
    for needed in map(Requirement, [*project["dependencies"], *(line for extra in extras for line in extra)]):
        pinned = pins().get(canonicalize_name(needed.name))
        assert pinned, f"{needed} is not pinned: run scripts/lock-image.sh"
        assert needed.specifier.contains(pinned), f"{needed} is not met: run scripts/lock-image.sh"


def test_the_cuda_image_looks_where_gke_mounts_the_driver():
    stage = (DEPLOY / "Dockerfile").read_text().partition(" AS cuda\n")[2].partition("\nFROM ")[0]
    assert re.search(r"^ENV .*LD_LIBRARY_PATH=/usr/local/nvidia/lib64\b", stage, re.MULTILINE)


def test_the_versions_agree():
    assert yaml.safe_load((CHART / "values.yaml").read_text())["image"]["rayVersion"] == pins()["ray"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version("rewardserve")


@pytest.mark.parametrize(
    ("files", "device"), [(["compose.yaml"], "cpu"), (["compose.yaml", "gpu.yaml"], "cuda")]
)
def test_compose_accepts_its_files(files, device):
    command = [tool("docker-compose"), *(f"--file={DEPLOY / 'compose' / name}" for name in files)]
    done = subprocess.run([*command, "config", "--format=json"], capture_output=True, text=True, check=True)
    services = json.loads(done.stdout)["services"]
    build = services["rewardserve"]["build"]
    assert services["rewardserve"]["image"] == f"rewardserve:{version('rewardserve')}-{device}"
    assert f" AS {build['args']['DEVICE']}\n" in Path(build["context"], build["dockerfile"]).read_text()
    for service in services.values():
        assert [port["host_ip"] for port in service["ports"]] == ["127.0.0.1"]
        assert all(Path(each["source"]).is_file() for each in service["volumes"] if each["type"] == "bind")


def test_prometheus_accepts_its_settings(tmp_path):
    shutil.copy(DEPLOY / "compose/prometheus.yaml", tmp_path)
    shutil.copy(CHART / "files/alerts.yaml", tmp_path)
    command = [tool("promtool"), "check", "config", tmp_path / "prometheus.yaml"]
    assert "rules found" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
