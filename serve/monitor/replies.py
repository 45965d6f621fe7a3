"""The replies of the routes that show monitored runs."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field


class Spread(BaseModel):
    """The count, mean and standard deviation of a value."""

    count: int
    mean: float
    std: float


class NotableItem(BaseModel):
    """An item that is worth reading, with the value that made it stand out."""

    id: str | int
    step: int | None
    value: float


class Figures(BaseModel):
    """Statistics of some items, null where unknown. Failed items count only in `items` and `failed`."""

    items: int
    failed: int
    reward: Spread | None
    length: Spread | None = Field(
        description="The length of the responses, in characters. For token ids, it is their count."
    )
    length_correlation: float | None
    length_correlation_in_groups: float | None
    truncated_share: float | None
    unfinished_share: float | None
    groups: int
    flat_group_share: float | None
    components: dict[str, Spread]
    disagreement: Spread | None
    novelty: Spread | None
    kl: Spread | None
    unshaped_reward: Spread | None
    gold: Spread | None
    gold_correlation: float | None
    gold_failed: int
    gold_skipped: int
    top_reward: list[NotableItem]
    most_disputed: list[NotableItem]
    most_novel: list[NotableItem]


class SeriesPoint(Figures):
    """The statistics of the positions from `first` to `last`."""

    first: int
    last: int


class GoldFit(BaseModel):
    """The fitted curve gold = start + d (alpha - beta log d), where d is the square root of KL."""

    start: float
    alpha: float
    beta: float
    peak_kl: float


class QuotedFigure(BaseModel):
    """A figure that a warning quotes, measured over the positions from `first` to `last`."""

    name: str = Field(description="What was measured, such as `length`, `reward` or `truncated_share`.")
    first: int
    last: int
    value: float
    text: str = Field(description="The value as the message writes it.")


class RunWarning(BaseModel):
    """A sign of trouble in a run. It is a reason to read samples, not proof."""

    code: str
    message: str
    since: int
    ids: list[str | int] = Field(default=[], description="The items to read.")
    peak: int | None = Field(default=None, description="Where gold was highest.")
    fit: GoldFit | None = None
    quoted: list[QuotedFigure] = []


class UsedModel(BaseModel):
    """A model that scored the run between two positions."""

    role: Literal["reward", "gold"]
    model: str
    fingerprint: str
    first: int
    last: int


class Resumed(BaseModel):
    """A return to an earlier step, as when training restarts from a checkpoint."""

    reached: int
    resumed_at: int


class RunSummary(BaseModel):
    """A run's size and warnings."""

    run: str
    started: datetime
    updated: datetime
    unit: Literal["step", "item"] = Field(description="What positions such as `first` and `last` count.")
    last: int
    items: int
    warnings: list[RunWarning]


class RunReply(RunSummary):
    """A run in full, with its totals and its series."""

    conclusion: list[str] = Field(description="What the run shows, in plain words.")
    models: list[UsedModel]
    resumed: list[Resumed]
    total: Figures
    series: list[SeriesPoint]


class RunsReply(BaseModel):
    """Every run, the most recently updated first."""

    runs: list[RunSummary]
    notes: list[str] = Field(description="Trouble with the state folder.")
