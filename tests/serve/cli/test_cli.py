import os
import subprocess
import sys

import pytest

from rewardserve.serve.cli import build_parser, main
from rewardserve.serve.cli.commands import serve
from rewardserve.serve.cli.flags import catalog_from


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("REWARDSERVE_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def started(monkeypatch):
    """The settings of each server that would have been started."""
    settings = []
    monkeypatch.setattr(serve, "run_server", lambda given, on_ready, source: settings.append(given))
    return settings


def models_for(*arguments):
    return catalog_from(build_parser().parse_args(["serve", *arguments])).models


def test_the_defaults_are_those_documented(started):
    assert main(["serve", "demo"]) == 0
    (settings,) = started
    assert (settings.host, settings.port, settings.scaling.replicas.max, settings.service.api_key) == (
        "127.0.0.1",
        8000,
        1,
        None,
    )
    assert settings.catalog.models == [{"path": "demo"}]


def test_flags_go_over_variables(monkeypatch, started):
    variables = {"MODEL": "a/b", "PORT": "9", "REPLICAS": "2", "API_KEY": "hush", "GPUS_PER_REPLICA": "4"}
    for name, value in {**variables, "DETERMINISTIC": "false", "MAX_LENGTH": "bad", "DTYPE": ""}.items():
        monkeypatch.setenv(f"REWARDSERVE_{name}", value)
    main(["serve", "--port", "10", "--max-length", "64"])
    (settings,) = started
    assert (settings.port, settings.scaling.replicas.min, settings.service.api_key) == (10, 2, "hush")
    assert settings.catalog.models == [{"path": "a/b", "gpus": 4, "deterministic": False, "max_length": 64}]
    assert "hush" not in repr(settings)


def test_a_switch_can_be_set_by_variable_and_unset_by_flag(monkeypatch):
    monkeypatch.setenv("REWARDSERVE_DETERMINISTIC", "1")
    assert models_for("demo")[0]["deterministic"] is True
    assert models_for("demo", "--no-deterministic")[0]["deterministic"] is False


def test_flags_fill_in_what_a_settings_file_leaves_out(tmp_path):
    (tmp_path / "models.yaml").write_text("models: [{path: a, dtype: float32}, {path: b}]")
    models = models_for("--config", str(tmp_path / "models.yaml"), "--dtype", "bfloat16")
    assert models == [{"path": "a", "dtype": "float32"}, {"path": "b", "dtype": "bfloat16"}]


def failure_of(arguments, capsys):
    try:
        status = main(["serve", *arguments])
    except SystemExit as stop:
        status = stop.code
    assert status in (1, 2)
    message = capsys.readouterr().err
    assert message.startswith("rewardserve: error: ")
    return message


@pytest.mark.parametrize(
    ("arguments", "variables", "named"),
    [
        ([], {}, "MODEL"),
        (["demo", "--config", "models.yaml"], {}, "not both"),
        (["--config", "missing.yaml"], {}, "missing.yaml"),
        (["demo", "--port", "70000"], {}, "port"),
        (["demo", "--replicas", "0"], {}, "replicas"),
        (["demo", "--max-lenght", "9"], {}, "--max-lenght"),
        (["demo", "--api-key", ""], {}, "API key"),
        (["demo"], {"REWARDSERVE_API_KEY": ""}, "API key"),
        (["demo"], {"REWARDSERVE_PORT": "http"}, "'http'"),
        (["demo"], {"REWARDSERVE_DETERMINISTIC": "maybe"}, "'maybe'"),
    ],
)
def test_a_bad_setting_gets_one_line(monkeypatch, capsys, started, arguments, variables, named):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (line,) = failure_of(arguments, capsys).splitlines()
    assert named in line
    assert not started


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("models: [", "not valid YAML"),
        ("", "mapping"),
        ("models: []", "at least one"),
        ("models: [demo]", "models[0]"),
        ("{models: [{path: demo}], defualt: demo}", "defualt"),
    ],
)
def test_a_bad_settings_file_is_named(tmp_path, capsys, started, text, named):
    (tmp_path / "models.yaml").write_text(text)
    message = failure_of(["--config", str(tmp_path / "models.yaml")], capsys)
    assert "models.yaml" in message
    assert named in message


def test_building_the_parser_imports_neither_torch_nor_ray():
    code = "import sys; from rewardserve.serve.cli import build_parser; build_parser(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "ray"} & set(modules.split())
