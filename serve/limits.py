"""How much one request may ask for."""

from dataclasses import dataclass

from rewardserve.models.keys import require_count
from rewardserve.serve.setting import setting


@dataclass(frozen=True)
class Limits:
    max_body_mb: int = setting(64, int, "the largest request body, in MiB")
    max_pairs: int = setting(16_384, int, "the most pairs or candidates in one request")

    def __post_init__(self) -> None:
        require_count(self, "max_body_mb")
        require_count(self, "max_pairs")
