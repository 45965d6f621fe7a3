"""The metrics that one process records. No label takes a value that a caller chose."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from rewardserve.models.core.results import Ranking, Result, Scores
from rewardserve.models.engine.backbone import Backbone
from rewardserve.models.engine.inputs import BatchReport
from rewardserve.models.engine.local_backbone import LocalBackbone
from rewardserve.models.model import RewardModel
from rewardserve.serve.errors import HTTPError
from rewardserve.serve.telemetry.aggregator import MetricFamily, MetricSeries, Values
from rewardserve.serve.telemetry.logs import log_request
from rewardserve.serve.telemetry.memory import memory_by_device

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
SIZES = tuple(2**power for power in range(18))
_MAGNITUDES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)
SCORES = (*(-each for each in reversed(_MAGNITUDES)), 0, *_MAGNITUDES)
_WILDEST = 1e6
"""One score far beyond this would leave a sum too coarse to count any other."""


class Metrics:
    """One process's Prometheus registry, which its `Reporter` sends to the aggregator."""

    def __init__(self, replicas: float = 1) -> None:
        """`replicas` is what this process counts for. A replica with an engine is counted by that."""
        self.replicas = replicas
        self._registry = CollectorRegistry()
        self._watched: dict[LocalBackbone, Callable[[BatchReport], None]] = {}
        self._requests = self._counter("requests", "Requests.", "route", "status")
        self._errors = self._counter("errors", "Failed requests.", "code")
        self._item_errors = self._counter("item_errors", "Failed items, with or without a fallback.", "code")
        self._items = self._counter("items", "Items in answered requests.")
        self._truncated = self._counter("truncated_items", "Items that were cut to fit.")
        self._input_tokens = self._counter("input_tokens", "Tokens in the inputs of answered requests.")
        self._computed_tokens = self._counter("computed_tokens", "Tokens run through the model.")
        self._cached_tokens = self._counter("cached_tokens", "Tokens taken from the prefix cache.")
        self._request_seconds = self._histogram("request_seconds", "A whole request.", SECONDS, "route")
        self._tokenize_seconds = self._histogram("tokenize_seconds", "A request's tokenizing.", SECONDS)
        self._queue_seconds = self._histogram("queue_seconds", "A request's wait for the device.", SECONDS)
        self._inference_seconds = self._histogram("inference_seconds", "A request's inference.", SECONDS)
        self._batch_seconds = self._histogram("batch_seconds", "One batch through the model.", SECONDS)
        self._batch_tokens = self._histogram("batch_tokens", "Tokens computed in one batch.", SIZES)
        self._batch_items = self._histogram("batch_items", "Items in one batch.", SIZES)
        self._scores = self._histogram("score", "The scores given, without fallbacks.", SCORES)
        # A sum that can fall would pass for a restart, so each sign has its own.
        self._score_magnitudes = self._counter("score_magnitudes", "The sum of absolute scores.", "sign")
        self._score_squares = self._counter("score_squares", "The sum of squared scores.")
        self._queued_tokens = self._gauge("queued_tokens", "Tokens waiting for the device.", "model")
        self._holders = self._gauge("model_replicas", "Replicas that serve it.", "model", "fingerprint")
        self._memory_used = self._gauge("memory_used_bytes", "What a replica holds.", "replica", "device")
        self._memory_size = self._gauge("memory_size_bytes", "What its device has.", "replica", "device")
        if replicas:
            self._gauge("replicas", "Replicas that are up.").set(replicas)

    def watch_queue(self, backlog: Callable[[], int], capacity: Callable[[], int]) -> None:
        """Adds the gauges of a process that answers HTTP."""
        self._gauge("front_ends", "Processes that answer HTTP.").set(1)
        self._gauge("backlog_tokens", "Work that has been accepted and is not done.").set_function(backlog)
        self._gauge("max_queued_tokens", "The backlog at which refusals begin.").set_function(capacity)

    def watch(self, model: RewardModel, replicas: float = 1) -> None:
        """Adds a model's series, with this process counting as `replicas` of those that serve it."""
        self._holders.labels(model.name, model.fingerprint).set(replicas)
        # Prometheus sees no increase in a series' first sample, so those that are known begin at zero.
        for metric in (self._items, self._truncated, self._input_tokens, self._scores, self._score_squares):
            metric.labels(model.name)
        for sign in ("positive", "negative"):
            self._score_magnitudes.labels(model.name, sign)
        self.watch_backbones(model.name, model.backbones)

    def watch_backbones(self, model: str, backbones: Sequence[Backbone]) -> None:
        """Records the backbones' batches. One that models share counts once, under the first of them."""
        added = []
        for backbone in backbones:
            if isinstance(backbone, LocalBackbone) and not any(map(backbone.shares_weights, self._watched)):
                self._watched[backbone] = partial(self._record_batch, model)
                added.append(backbone)
        self._queued_tokens.labels(model).set_function(lambda: sum(each.queued_tokens for each in added))
        for backbone in added:
            backbone.observers.append(self._watched[backbone])
            self._computed_tokens.labels(model)
            self._cached_tokens.labels(model)

    def unwatch(self) -> None:
        """Drops the gauges of all models, as they are about to be replaced. Their counters go on."""
        self._holders.clear()
        self._queued_tokens.clear()
        while self._watched:
            backbone, observer = self._watched.popitem()
            backbone.observers.remove(observer)

    def record_request(self, model: str, route: str, status: int, seconds: float) -> None:
        self._requests.labels(model, route, status).inc()
        self._request_seconds.labels(model, route).observe(seconds)
        log_request(model, route, status, seconds)

    def record_result(self, result: Result, details: Iterable[Mapping[str, Any]]) -> None:
        model = result.model
        self._input_tokens.labels(model).inc(result.usage.tokens)
        self._tokenize_seconds.labels(model).observe(result.timing.tokenize)
        self._queue_seconds.labels(model).observe(result.timing.queue)
        self._inference_seconds.labels(model).observe(result.timing.inference)
        items = self._items.labels(model)
        for item in details:
            items.inc()
            if item.get("truncated_tokens"):
                self._truncated.labels(model).inc()
            if error := item.get("error"):
                self._item_errors.labels(model, error["code"]).inc()
        self._record_scores(model, _real_scores(result))

    def record_error(self, model: str, error: HTTPError) -> None:
        self._errors.labels(model, error.code).inc()
        for item in error.items.values():
            self._item_errors.labels(model, item.code).inc()

    def read(self, replica: str) -> tuple[Values, Values]:
        """Returns the totals and the gauges."""
        for device, (used, size) in memory_by_device().items():
            self._memory_used.labels(replica, device).set(used)
            self._memory_size.labels(replica, device).set(size)
        totals: dict[MetricSeries, float] = {}
        gauges: dict[MetricSeries, float] = {}
        for metric in self._registry.collect():
            family = MetricFamily(metric.name, metric.documentation, metric.type)
            for sample in metric.samples:
                if not sample.name.endswith("_created"):
                    series = MetricSeries(family, sample.name, tuple(sample.labels.items()))
                    (gauges if metric.type == "gauge" else totals)[series] = sample.value
        return totals, gauges

    def _record_scores(self, model: str, scores: Sequence[float]) -> None:
        histogram = self._scores.labels(model)
        for score in scores:
            histogram.observe(score)
        tame = [min(max(score, -_WILDEST), _WILDEST) for score in scores]
        self._score_magnitudes.labels(model, "positive").inc(sum(each for each in tame if each > 0))
        self._score_magnitudes.labels(model, "negative").inc(-sum(each for each in tame if each < 0))
        self._score_squares.labels(model).inc(sum(each * each for each in tame))

    def _record_batch(self, model: str, report: BatchReport) -> None:
        self._batch_seconds.labels(model).observe(report.seconds)
        self._batch_tokens.labels(model).observe(report.computed_tokens)
        self._batch_items.labels(model).observe(report.items)
        self._computed_tokens.labels(model).inc(report.computed_tokens)
        self._cached_tokens.labels(model).inc(report.cached_tokens)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"rewardserve_{name}", meaning, ["model", *labels], registry=self._registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"rewardserve_{name}", meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
        return Histogram(
            f"rewardserve_{name}", meaning, ["model", *labels], registry=self._registry, buckets=buckets
        )


def _real_scores(result: Result) -> list[float]:
    scored: Iterable[tuple[float | None, Mapping[str, Any]]] = ()
    if isinstance(result, Scores):
        scored = zip(result.scores, result.details, strict=True)
    elif isinstance(result, Ranking):
        scored = ((each.score, each.details) for each in result.results)
    return [score for score, details in scored if score is not None and "error" not in details]
