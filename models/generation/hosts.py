"""The servers behind an endpoint's URLs, and the choice of one for each request."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

REST_SECONDS = 10.0
"""After a failure, a host gets no request for this long, unless no other is left to try."""


@dataclass(eq=False)
class Host:
    """One URL, with its load and its latest failure."""

    url: str
    in_flight: int = 0
    last_sent: float = 0.0
    paused_until: float = 0.0
    """A `Retry-After` holds back every request to the host, and not only the one that it answered."""
    _rests_until: float | None = None

    @contextmanager
    def sending(self) -> Iterator[None]:
        self.in_flight, self.last_sent = self.in_flight + 1, time.monotonic()
        try:
            yield
        finally:
            self.in_flight -= 1

    def answered(self) -> None:
        self._rests_until = None

    def failed(self, pause: float = 0.0) -> None:
        now = time.monotonic()
        self.paused_until = max(self.paused_until, now + pause)
        self._rests_until = now + max(REST_SECONDS, pause)

    @property
    def is_failing(self) -> bool:
        return self._rests_until is not None

    @property
    def is_avoided(self) -> bool:
        """True from a failure to the next answer, but for one trial request after each rest."""
        return self._rests_until is not None and (self.in_flight > 0 or time.monotonic() < self._rests_until)


def best_of(hosts: Sequence[Host]) -> Host:
    """Chooses the least loaded of the hosts that work. Equals take turns."""
    now = time.monotonic()
    return min(
        hosts, key=lambda host: (max(now, host.paused_until), host.is_avoided, host.in_flight, host.last_sent)
    )
