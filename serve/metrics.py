"""Prometheus metrics. No label takes a value that a caller chose."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from rewardserve.models.engine.backbone import Backbone
from rewardserve.models.engine.reads import PassReport
from rewardserve.models.model import RewardModel
from rewardserve.models.results import Result
from rewardserve.serve.errors import HTTPError

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
SIZES = tuple(2**power for power in range(18))


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._watched: list[Backbone] = []
        self._requests = self._counter("requests", "Requests.", "route", "status")
        self._errors = self._counter("errors", "Failed requests.", "code")
        self._item_errors = self._counter("item_errors", "Failed items, with or without a stand-in.", "code")
        self._items = self._counter("items", "Items in answered requests.")
        self._truncated = self._counter("truncated_items", "Items that were cut to fit.")
        self._input_tokens = self._counter("input_tokens", "Tokens in the inputs of answered requests.")
        self._computed_tokens = self._counter("computed_tokens", "Tokens run through the model.")
        self._cached_tokens = self._counter("cached_tokens", "Tokens taken from the prefix cache.")
        self._request_seconds = self._histogram("request_seconds", "A whole request.", SECONDS, "route")
        self._tokenize_seconds = self._histogram("tokenize_seconds", "A request's tokenizing.", SECONDS)
        self._queue_seconds = self._histogram("queue_seconds", "A request's wait for the device.", SECONDS)
        self._inference_seconds = self._histogram("inference_seconds", "A request's inference.", SECONDS)
        self._batch_seconds = self._histogram("batch_seconds", "One pass through the model.", SECONDS)
        self._batch_tokens = self._histogram("batch_tokens", "Tokens computed in one pass.", SIZES)
        self._batch_items = self._histogram("batch_items", "Items in one pass.", SIZES)
        self._queued_tokens = Gauge(
            "rewardserve_queued_tokens", "Tokens waiting for the device.", ["model"], registry=self._registry
        )

    def watch(self, model: RewardModel) -> None:
        """A backbone that several models share counts once, under the first of them."""
        known = len(self._watched)
        for backbone in model.backbones:
            if not any(map(backbone.shares_weights, self._watched)):
                self._watched.append(backbone)
        own = self._watched[known:]
        self._queued_tokens.labels(model.name).set_function(lambda: sum(each.queued_tokens for each in own))
        for backbone in own:
            backbone.observers.append(partial(self._record_pass, model.name))

    def record_request(self, model: str, route: str, status: int, seconds: float) -> None:
        self._requests.labels(model, route, status).inc()
        self._request_seconds.labels(model, route).observe(seconds)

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

    def record_error(self, model: str, error: HTTPError) -> None:
        self._errors.labels(model, error.code).inc()
        for item in error.items.values():
            self._item_errors.labels(model, item.code).inc()

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def _record_pass(self, model: str, report: PassReport) -> None:
        self._batch_seconds.labels(model).observe(report.seconds)
        self._batch_tokens.labels(model).observe(report.computed_tokens)
        self._batch_items.labels(model).observe(report.items)
        self._computed_tokens.labels(model).inc(report.computed_tokens)
        self._cached_tokens.labels(model).inc(report.cached_tokens)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"rewardserve_{name}", meaning, ["model", *labels], registry=self._registry)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
        return Histogram(
            f"rewardserve_{name}", meaning, ["model", *labels], registry=self._registry, buckets=buckets
        )
