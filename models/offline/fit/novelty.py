"""Saves a novelty file in a fitted model's folder."""

from pathlib import Path

from rewardserve.models.checkpoints.fitted_model import NOVELTY_FILE
from rewardserve.models.checkpoints.novelty.file import NoveltyFile
from rewardserve.models.checkpoints.novelty.measure import StateSummary
from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.config.settings import ModelSettings
from rewardserve.models.kinds import kind_named
from rewardserve.models.kinds.base.score_head import score_head_kind
from rewardserve.models.loading import prepare


def save_novelty(summary: StateSummary, engine: EngineSettings, folder: Path) -> None:
    """Marks the summary as that of the model in the folder, which has the base's states."""
    settings = prepare(ModelSettings(name=folder.name, path=str(folder), engine=engine))
    origin = score_head_kind(kind_named(str(settings.kind))).origin(settings)
    NoveltyFile(summary, origin).write(folder / NOVELTY_FILE)
