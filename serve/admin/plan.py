"""The plan that all of a server's processes follow, and the messages between them and the coordinator."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from rewardserve.models.catalog import Catalog
from rewardserve.serve.rpc import RpcAddress

PING = "ping"


@dataclass(frozen=True)
class Version:
    """One reading of the settings. The first process of a deployment to load it pins its files."""

    id: str
    catalog: Catalog | None = None
    """The models, or None for those that the server was started with."""


@dataclass(frozen=True)
class Plan:
    """The state that every process is to be in. It is stored, so a process that starts later finds it."""

    version: Version
    number: int = 0
    """Counts the plans that have been published."""
    refusal: Literal["asleep", "reloading"] | None = None
    """The error code with which front ends refuse calls."""
    offloaded: bool = False
    """True if the weights are to be off their devices."""


class PlanStore(Protocol):
    """Holds the plan where it outlives every process. Its methods may block."""

    def read(self) -> Plan: ...

    def write(self, plan: Plan) -> None: ...


class Members(Protocol):
    """The addresses at which one deployment's processes take the coordinator's requests. It may block."""

    def addresses(self) -> Mapping[str, RpcAddress]: ...

    def add(self, address: RpcAddress) -> None: ...

    def remove(self, address: RpcAddress) -> None: ...


class Follow(NamedTuple):
    """A request to bring the process in line with the stored plan."""


class Stage(NamedTuple):
    """A request to load and check a version without serving it. The next plan adopts or discards it."""

    version: Version


class Report(NamedTuple):
    """A process's response to `Follow` or `Stage`."""

    error: str | None = None
    serving: Mapping[str, str] = {}
    """The fingerprints of the plan's version, by the models' names."""
    staged: Mapping[str, str] = {}
    gpu_bytes: int = 0
