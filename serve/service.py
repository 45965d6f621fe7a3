"""The models that one replica holds."""

from collections.abc import Sequence

from rewardserve.models.errors import LoadError, RewardError
from rewardserve.models.model import RewardModel
from rewardserve.serve.errors import HTTPError
from rewardserve.serve.metrics import Metrics
from rewardserve.serve.monitor.book import RunBook
from rewardserve.serve.monitor.watcher import Monitor
from rewardserve.serve.settings import ServiceSettings
from rewardserve.serve.shared import InProcess, Shared


class Service:
    def __init__(
        self,
        models: Sequence[RewardModel],
        default: str | None = None,
        settings: ServiceSettings | None = None,
        runs: Shared[RunBook] | None = None,
    ) -> None:
        """Without `runs`, this replica is the whole service and keeps them itself."""
        self.settings = settings or ServiceSettings()
        self.models = {model.name: model for model in models}
        self.default = models[0].name if len(models) == 1 else default
        self.metrics = Metrics()
        runs = runs or InProcess(RunBook(self.settings.monitor))
        self.monitor = Monitor(self.settings.monitor, self.models, runs)
        self.ready = False

    async def start(self) -> None:
        """Becomes ready once every model has given a real score."""
        for model in self.models.values():
            try:
                await model.aprobe()
            except RewardError as error:
                raise LoadError(f"{model.name} cannot score even a two-word pair: {error}") from error
            self.metrics.watch(model)
        self.ready = True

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
        for model in self.models.values():
            model.close()
