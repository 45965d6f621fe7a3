"""The run monitor's settings."""

from dataclasses import dataclass

from rewardserve.serve.setting import setting


@dataclass(frozen=True)
class MonitorSettings:
    state_dir: str | None = setting(None, str, "the folder that keeps monitored runs through restarts")
    gold_model: str | None = setting(None, str, "a served model that also scores a sample of each run")
