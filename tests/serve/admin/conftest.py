import asyncio
import shutil
from types import SimpleNamespace

import pytest

from tests.support.models.checkpoints import reference_scores, save_classifier
from tests.support.serve.in_one_process import OneProcessServer, stand_in_for_ray

PAIRS = [("why is the sky so blue today? " * 3, response) for response in ("no", "it is")]


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Three trainings of one model, each with its scores from plain transformers."""
    folders = [save_classifier(tmp_path_factory.mktemp("training"), seed=seed) for seed in range(3)]
    return [
        SimpleNamespace(folder=each, scores=pytest.approx(reference_scores(each, PAIRS), abs=1e-4))
        for each in folders
    ]


@pytest.fixture
def trained(checkpoints, tmp_path):
    """A folder with the first checkpoint, which `train` overwrites in place."""
    folder = shutil.copytree(checkpoints[0].folder, tmp_path / "model")

    def train(to):
        with (folder / "model.safetensors").open("r+b") as file:
            file.write((checkpoints[to].folder / "model.safetensors").read_bytes())

    entry = {"name": "rm", "path": folder, "device": "cpu", "prefix_cache_mb": 1}
    return SimpleNamespace(
        folder=folder, entry=entry, train=train, scores=[each.scores for each in checkpoints]
    )


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Runs a scenario on a server of these models."""
    stand_in_for_ray(monkeypatch)

    def serve(scenario, *models, **settings):
        async def run():
            try:
                async with OneProcessServer(tmp_path / "settings.yaml", *models, **settings) as server:
                    await asyncio.wait_for(scenario(server), 120)
            finally:
                # Before Python 3.12, `wait_for` can lose a cancellation, and `asyncio.run` sends only one.
                while left := asyncio.all_tasks() - {asyncio.current_task()}:
                    for task in left:
                        task.cancel()
                    await asyncio.wait(left, timeout=0.1)

        asyncio.run(run())

    return serve
