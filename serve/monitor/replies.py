"""What `/runs` answers."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field


class Spread(BaseModel):
    count: int
    mean: float
    std: float


class NotableItem(BaseModel):
    id: str | int
    step: int | None
    value: float


class Figures(BaseModel):
    """Null stands for what the calls gave no way to know. Failed items count only in `items` and `failed`."""

    items: int
    failed: int
    reward: Spread | None
    length: Spread | None = Field(description="Of the response, in characters.")
    length_correlation: float | None
    length_correlation_in_groups: float | None
    truncated_share: float | None
    unfinished_share: float | None
    groups: int
    flat_group_share: float | None
    components: dict[str, Spread]
    disagreement: Spread | None
    kl: Spread | None
    unshaped_reward: Spread | None
    gold: Spread | None
    gold_correlation: float | None
    gold_failed: int
    gold_skipped: int
    top_reward: list[NotableItem]
    most_disputed: list[NotableItem]


class SeriesPoint(Figures):
    first: int
    last: int


class GoldFit(BaseModel):
    """gold = start + d (alpha - beta log d), where d is the square root of KL."""

    start: float
    alpha: float
    beta: float
    peak_kl: float


class RunWarning(BaseModel):
    code: str
    message: str
    since: int
    ids: list[str | int] = Field(default=[], description="The items to read.")
    peak: int | None = Field(default=None, description="Where gold was highest.")
    fit: GoldFit | None = None


class UsedModel(BaseModel):
    role: Literal["reward", "gold"]
    model: str
    fingerprint: str
    first: int
    last: int


class Resumed(BaseModel):
    reached: int
    resumed_at: int


class RunSummary(BaseModel):
    run: str
    started: datetime
    updated: datetime
    unit: Literal["step", "item"] = Field(description="What positions such as `first` and `last` count.")
    last: int
    items: int
    warnings: list[RunWarning]


class RunReply(RunSummary):
    models: list[UsedModel]
    resumed: list[Resumed]
    total: Figures
    series: list[SeriesPoint]


class RunsReply(BaseModel):
    runs: list[RunSummary]
    notes: list[str] = Field(description="Trouble with the state folder.")
