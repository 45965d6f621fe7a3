"""How many replicas there are, what each holds, and how it stops."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rewardserve.models.errors import LoadError
from rewardserve.models.keys import check_numbers, parse_record, require, require_count
from rewardserve.models.placement import Placement

DRAIN_SECONDS = 30


def _require_seconds(record: object, *names: str) -> None:
    check_numbers(record, *names)
    for name in names:
        value = getattr(record, name)
        require(record, name, value is not None and value >= 0, "a number of seconds, 0 or more")


@dataclass(frozen=True)
class Replicas:
    min: int
    max: int
    target_queued_tokens: int = 32_768
    """The backlog for each replica beyond which more are added."""
    upscale_delay_seconds: float = 10
    downscale_delay_seconds: float = 600

    def __post_init__(self) -> None:
        for name in ("min", "max", "target_queued_tokens"):
            require_count(self, name)
        require(self, "max", self.max >= self.min, f"at least min, which is {self.min}")
        _require_seconds(self, "upscale_delay_seconds", "downscale_delay_seconds")

    @classmethod
    def parse(cls, given: object) -> "Replicas":
        if isinstance(given, Mapping):
            return parse_record(cls, given, "replicas")
        if type(given) is not int or given < 1:
            raise LoadError(f"replicas must be a whole number of at least 1, or min and max, not {given!r}")
        return cls(given, given)


@dataclass(frozen=True)
class Scaling:
    replicas: Replicas = field(default_factory=lambda: Replicas(1, 1))
    cpus: float | None = None
    """For each replica; also its threads."""
    gpus: float | None = None
    """For each replica that answers HTTP. By default, what its models need."""
    drain_seconds: float = DRAIN_SECONDS

    def __post_init__(self) -> None:
        check_numbers(self, "cpus")
        require(self, "cpus", self.cpus is None or self.cpus > 0, "above 0")
        Placement(self.gpus)
        _require_seconds(self, "drain_seconds")
