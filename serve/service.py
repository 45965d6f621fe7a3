"""The models that one replica holds."""

from collections.abc import Sequence

from rewardserve.models.errors import LoadError, RewardError
from rewardserve.models.model import RewardModel
from rewardserve.serve.admission import Admission
from rewardserve.serve.errors import HTTPError
from rewardserve.serve.health import require_healthy
from rewardserve.serve.ledger import Ledger
from rewardserve.serve.metrics import Metrics
from rewardserve.serve.monitor.book import RunBook
from rewardserve.serve.monitor.watcher import Monitor
from rewardserve.serve.reporter import Reporter
from rewardserve.serve.settings import ServiceSettings
from rewardserve.serve.shared import InProcess, Shared
from rewardserve.serve.trainers.policy import load_policy


class Service:
    def __init__(
        self,
        models: Sequence[RewardModel],
        default: str | None = None,
        settings: ServiceSettings | None = None,
        runs: Shared[RunBook] | None = None,
        ledger: Shared[Ledger] | None = None,
    ) -> None:
        """Without `runs` and `ledger`, this replica is the whole service and keeps them itself."""
        self.settings = settings or ServiceSettings()
        self.models = {model.name: model for model in models}
        self.default = models[0].name if len(models) == 1 else default
        self.metrics = Metrics()
        self.metrics.watch_queue(lambda: self.queued_tokens, self.settings.limits.max_queued_tokens)
        self.reporter = Reporter(self.metrics.read, ledger or InProcess(Ledger()))
        self._own_book: RunBook | None = None
        if runs is None:
            self._own_book = RunBook(self.settings.monitor)
            runs = InProcess(self._own_book)
        self.monitor = Monitor(self.settings.monitor, self.models, runs, lambda: self.queued_tokens > 0)
        self.policy = load_policy(self.settings.trainers)
        self.admission = Admission(self.settings.limits.max_queued_tokens)
        self.ready = False

    @property
    def queued_tokens(self) -> int:
        """An estimate of all the work that has been admitted or waits to be, and is not yet done."""
        return self.admission.queued_tokens

    async def start(self) -> None:
        """Becomes ready once every model has given a real score."""
        for model in self.models.values():
            try:
                await model.aprobe()
            except RewardError as error:
                raise LoadError(f"{model.name} cannot score even a two-word pair: {error}") from error
            self.metrics.watch(model)
        self.ready = True

    def require_healthy(self) -> None:
        require_healthy((model.resources for model in self.models.values()), self.settings.health)

    def choose(self, name: str | None) -> RewardModel:
        name = self.default if name is None else name
        if name in self.models:
            return self.models[name]
        served = ", ".join(self.models)
        if name is None:
            raise HTTPError(422, "model_required", f"set `model` to one of: {served}")
        raise HTTPError(404, "unknown_model", f"no model is named {name!r:.100}; this server has: {served}")

    def close(self) -> None:
        self.ready = False
        if self._own_book:
            self._own_book.close()
        for model in self.models.values():
            model.close()
