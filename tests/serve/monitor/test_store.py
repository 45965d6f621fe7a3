import subprocess
import sys
import time
from pathlib import Path

import pytest

from rewardserve.serve.config.monitor import MonitorSettings
from rewardserve.serve.errors import StartError
from rewardserve.serve.monitor.registry import RunRegistry
from rewardserve.serve.monitor.store import decode
from tests.support.serve.runs import call


@pytest.fixture
def opened(tmp_path):
    registries = []

    def open_registry(*calls, **settings):
        registries.append(RunRegistry(MonitorSettings(state_dir=str(tmp_path / "state"), **settings)))
        registries[-1].record(calls)
        return registries[-1]

    yield open_registry
    for registry in registries:
        registry.close()


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_restart_keeps_figures_keys_and_open_groups(opened):
    before = opened(call([1.0, 2.0], 0, key="a"), call([3.0], 1, key="b"))
    before.close()
    after = opened()
    assert after.report("run") == before.report("run")
    assert after.record([call([3.0], 1, key="b"), call([3.0], 1, key="c")]) == [None, 1]
    assert [point.flat_group_share for point in after.report("run").series] == [0, 1]


def test_runs_are_saved_without_a_clean_end_and_without_torch(tmp_path, opened):
    script = f"""
import sys, time
from rewardserve.serve.monitor.registry import RunRegistry, MonitorSettings
from tests.support.serve.runs import call
RunRegistry(MonitorSettings(state_dir={str(tmp_path / "state")!r})).record([call([4.0], 0)])
assert "torch" not in sys.modules
time.sleep(120)
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[3]) as process:
        while process.poll() is None and not [*tmp_path.rglob("*.jsonl")]:
            time.sleep(0.1)
        process.kill()
    assert opened().report("run").total.reward.mean == 4


def test_a_name_is_never_a_path(tmp_path, opened):
    names = ["../../outside", "/tmp/x", "a\0b\n\u2028", "CON", "Run", "run", "é" * 128]
    opened(*(call([1.0], run=name) for name in names)).close()
    assert [path.parent for path in files_in(tmp_path)] == [tmp_path / "state/runs"] * len(names)
    assert {each.run for each in opened().overview().runs} == set(names)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda content: content[:-40], "damaged"),
        (lambda content: b"", "damaged"),
        (lambda content: content.replace(b"1.5", b"2.5"), "damaged"),
        (lambda content: content.replace(b'"format_version": 1', b'"format_version": 3'), "version 3"),
    ],
)
def test_an_unreadable_file_is_reported_and_kept(tmp_path, opened, spoil, reason):
    opened(call([1.5], 0)).close()
    (path,) = files_in(tmp_path)
    path.write_bytes(spoilt := spoil(path.read_bytes()))
    registry = opened()
    assert reason in registry.overview().notes[0]
    registry.close()
    assert (registry.report("run"), path.read_bytes()) == (None, spoilt)

    opened(call([7.0], 0)).close()
    assert spoilt in [each.read_bytes() for each in files_in(tmp_path)]
    assert opened().report("run").total.reward.mean == 7


def test_a_forgotten_run_leaves_no_file(tmp_path, opened):
    for name in "abcde":
        opened(call([1.0], run=name), max_runs=2).close()
    assert len(files_in(tmp_path)) == 2


def test_a_new_server_takes_up_what_the_old_one_wrote_meanwhile(opened):
    new = opened()
    opened(call([1.0], 0)).close()
    new.close()
    assert new.report("run").items == 1


def test_a_failed_save_is_reported_and_made_good(tmp_path, opened):
    registry, folder = opened(), tmp_path / "state/runs"
    folder.rmdir()
    folder.touch()
    registry.record([call([1.0], 0)])
    registry.close()
    assert any("cannot be saved" in note for note in registry.overview().notes)
    folder.unlink()
    registry.close()
    assert (registry.overview().notes, opened().report("run").items) == ([], 1)


def test_an_unusable_folder_stops_the_start(tmp_path, opened):
    (tmp_path / "state").touch()
    with pytest.raises(StartError, match="state_dir: cannot write"):
        opened()


def test_version_1_stays_readable():
    run = decode((Path(__file__).parent / "version_1.jsonl").read_bytes())
    assert (run.name, run.total.reward.mean, run.total.top_reward[0].id) == ("run", 2, "best")
    assert run.record(call([1.0], 1, key="k")) is None
    assert [point.first for point in run.series.in_order()] == [0, 1]
