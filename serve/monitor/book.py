"""Every monitored run. The service has one book, in its collector."""

from rewardserve.serve.monitor.settings import MonitorSettings


class RunBook:
    def __init__(self, settings: MonitorSettings) -> None:
        self._settings = settings

    def close(self) -> None:
        pass
