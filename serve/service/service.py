"""The work behind the routes of one front end."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from typing import Any

from rewardserve.clients.schemas import CompareRequest, RequestOptions, RerankRequest, ScoreRequest
from rewardserve.models.core.errors import LoadError
from rewardserve.models.core.pooling import Pooling, PoolingInput
from rewardserve.models.core.results import Comparison, Ranking, Rendering, Result, Scores
from rewardserve.models.model import RewardModel
from rewardserve.models.runtime.chunks import AT_ONCE, Chunks
from rewardserve.serve.config.scaling import ReplicaShape
from rewardserve.serve.config.settings import ServiceSettings
from rewardserve.serve.engines.choice import prompt_key
from rewardserve.serve.engines.pool import EnginePool
from rewardserve.serve.errors import HTTPError, ServiceError, too_large
from rewardserve.serve.monitor.client import Monitor
from rewardserve.serve.monitor.registry import RunRegistry
from rewardserve.serve.rpc import InProcess, Shared
from rewardserve.serve.service import bodies, token_estimate
from rewardserve.serve.service.admission import Admission
from rewardserve.serve.service.context import RequestContext
from rewardserve.serve.service.health import Readiness, require_healthy
from rewardserve.serve.service.lineup import Lineup
from rewardserve.serve.service.policy import load_policy
from rewardserve.serve.service.rollouts import Trainer, log_what_trainers_miss
from rewardserve.serve.telemetry.aggregator import MetricsAggregator
from rewardserve.serve.telemetry.metrics import Metrics
from rewardserve.serve.telemetry.reporter import Reporter


class Service:
    """Holds one front end's models and queue, and answers each scoring route with one method.

    Each of those methods chooses the model, waits for admission, runs the model and records the result.
    """

    def __init__(
        self,
        models: Sequence[RewardModel],
        default: str | None = None,
        settings: ServiceSettings | None = None,
        collector: Shared[Any] | None = None,
        *,
        engines: Sequence[EnginePool] = (),
        shape: ReplicaShape | None = None,
        admission: Admission | None = None,
    ) -> None:
        """Without a `collector`, this process is the whole service, and keeps the runs and metrics itself."""
        self.settings = settings or ServiceSettings()
        self._lineup, self._shape = Lineup(models, default, engines), shape or ReplicaShape()
        self._refusal: ServiceError | None = None
        self.admission = admission or Admission(self.settings)
        self.metrics = Metrics(replicas=0 if self._shape.has_engine else 1 / self._shape.processes)
        self.metrics.watch_queue(lambda: self.queued_tokens, lambda: self.admission.capacity)
        self.reporter = Reporter(
            self.metrics.read, collector or InProcess(MetricsAggregator()), self.metrics.replicas
        )
        self._own_runs: RunRegistry | None = None
        if (runs := collector) is None:
            self._own_runs = RunRegistry(self.settings)
            runs = InProcess(self._own_runs)
        self.monitor = Monitor(self.settings, self.models, runs, lambda: self.queued_tokens > 0)
        self.policy = load_policy(self.settings)
        self.readiness = Readiness()
        self.ready = False

    @property
    def models(self) -> Mapping[str, RewardModel]:
        """The models that new calls get, by name."""
        return self._lineup.models

    @property
    def default(self) -> str | None:
        return self._lineup.default

    @property
    def is_asleep(self) -> bool:
        return self._refusal is not None and self._refusal.code == "asleep"

    @property
    def queued_tokens(self) -> int:
        """An estimate of all the work that has been admitted or waits to be, and is not yet done."""
        return self.admission.queued_tokens

    def record_error(self, model: str, error: HTTPError) -> None:
        self.metrics.record_error(model, error)
        if error.code == "overloaded":
            self.admission.note_overload()

    def published_limits(self) -> dict[str, int]:
        """Returns the limits that a client needs to size its requests."""
        limits = self.settings
        queue = limits.max_queued_tokens or self.admission.capacity * self._shape.processes
        return {
            "max_body_bytes": limits.max_body_bytes,
            "max_pairs": limits.max_pairs,
            "max_queued_tokens": queue,
        }

    async def start(self) -> None:
        """Becomes ready once every model has given a real score, or is waiting for its endpoint."""
        await self.check(self._lineup)
        self.use(self._lineup)

    async def check(self, lineup: Lineup) -> None:
        """Raises LoadError unless these models can be served."""
        self.monitor.check(lineup.models)
        for model in lineup.models.values():
            await self.readiness.probe(model)
            serving = self.models.get(model.name)
            if (reason := self.readiness.reason(model)) and serving and not self.readiness.reason(serving):
                raise LoadError(f"{model.name} would be waiting for its endpoint: {reason}")

    def use(self, lineup: Lineup) -> None:
        """Gives all new calls to these models. Closing the earlier ones is left to the caller."""
        self._lineup, self.ready = lineup, bool(lineup.models)
        self.monitor.use(lineup.models)
        self.monitor.pause_gold(bool(self._refusal) or not self.ready)
        self.admission.forget_rate()
        self.metrics.unwatch()
        for model in lineup.models.values():
            self.metrics.watch(model, replicas=1 / self._shape.processes)

    async def refuse(self, error: ServiceError | None) -> None:
        """Refuses new calls with the error, and waits for those that have begun. None lets calls in again."""
        self._refusal = error
        self.monitor.pause_gold(bool(error) or not self.ready)
        if error:
            await self._lineup.drain()

    def require_open(self) -> None:
        """Raises ServiceError while calls are refused, or there are no models."""
        if self._refusal:
            raise replace(self._refusal)
        if not self.models:
            raise ServiceError("not_ready", "the models are not ready to score")

    def require_process_healthy(self) -> None:
        """Raises ServiceError if this process has to be replaced. A failed engine is no reason for that."""
        require_healthy((model.resources for model in self.models.values()), self.settings.stall_seconds)

    def require_healthy(self) -> None:
        """Raises ServiceError if this process has failed, or all of its engines have."""
        self.require_process_healthy()
        for pool in self._lineup.probed_engines:
            pool.require_healthy()

    def require_ready(self) -> None:
        self.require_open()
        if not self.ready or all(map(self.readiness.reason, self.models.values())):
            raise ServiceError("not_ready", "the models are not ready to score")
        self.require_process_healthy()
        for pool in self._lineup.probed_engines:
            pool.require_ready()

    async def score(self, body: ScoreRequest, context: RequestContext) -> Scores:
        pairs = bodies.pairs_in(body)
        with self._using(body, context) as model:
            return await self._score(model, pairs, body, context)

    async def score_rollouts(
        self, body: RequestOptions, rollouts: Sequence[Any], trainer: Trainer, context: RequestContext
    ) -> Scores:
        """Scores a trainer's rollouts. The result's fingerprint covers the policy's tokenizer too."""
        policy = self.policy
        suffix = f".{policy.fingerprint}" if policy else ""
        with self._using(body, context, suffix) as model:
            if bodies.model_options(body).get("on_error", model.defaults.on_error) is None:
                message = "a trainer cannot use a null reward; set on_error to a number, or to fail"
                raise ServiceError("invalid_option", message)
            self.check_count(rollouts)
            pairs = await context.offload(lambda: [trainer.pair(each, policy) for each in rollouts])
            result = await self._score(model, pairs, body, context, trainer.queue_seconds, suffix)
        log_what_trainers_miss(result, policy)
        return result

    async def rerank(self, body: RerankRequest, context: RequestContext) -> Ranking:
        with self._using(body, context) as model:
            shared = bodies.shared_fields(body)
            if not model.scores_alone:
                _refuse_run(body, model.name)
            responses: list[Any] = body.responses
            options = bodies.model_options(body)
            async with self._admit(model, responses, context, {**shared, "prompt": body.prompt}) as chunks:
                result = await model.arerank(
                    body.prompt, responses, vote=body.vote, shared=shared, pieces=chunks, **options
                )
        self._record(result, [each.details for each in result.results], context)
        if body.run is not None:
            self.monitor.observe(
                body.run, body.step, context.idempotency_key, *bodies.as_scored(body, result)
            )
        return replace(result, results=result.results[: body.top_n])  # Runs and metrics count the rest too.

    async def compare(self, body: CompareRequest, context: RequestContext) -> Comparison:
        _refuse_run(body, "/compare")
        with self._using(body, context) as model:
            shared = bodies.shared_fields(body)
            sides: list[Any] = [body.a, body.b]
            async with self._admit(model, sides, context, {**shared, "prompt": body.prompt}):
                result = await model.acompare(
                    body.prompt, *sides, shared=shared, **bodies.model_options(body)
                )
        self._record(result, result.details, context)
        return result

    async def render(self, body: ScoreRequest, context: RequestContext) -> Rendering:
        with self._using(body, context) as model:
            pairs = bodies.pairs_in(body)
            async with self._admit(model, pairs, context) as chunks:
                result = await model.arender(pairs, pieces=chunks, **bodies.model_options(body))
        context.timing = result.timing
        return result

    async def pool(
        self, options: RequestOptions, inputs: Sequence[PoolingInput], context: RequestContext
    ) -> Pooling:
        with self._using(options, context) as model:
            pairs = await context.offload(lambda: [*map(bodies.as_pair, inputs)])
            async with self._admit(model, pairs, context) as chunks:
                result = await model.apool(inputs, pieces=chunks)
        self._record(result, [each.details for each in result.outputs], context)
        return result

    def check_count(self, items: Sequence[Any]) -> None:
        if len(items) > (most := self.settings.max_pairs):
            raise too_large(f"the request has {len(items)} items, over the limit of {most}", "max_pairs")

    def close(self) -> None:
        self.ready = False
        if self._own_runs:
            self._own_runs.close()
        self._lineup.disconnect()
        self._lineup.close_models()

    async def _score(
        self,
        model: RewardModel,
        pairs: Sequence[Any],
        body: RequestOptions,
        context: RequestContext,
        timeout: float = 0.0,
        fingerprint_suffix: str = "",
    ) -> Scores:
        async with self._admit(model, pairs, context, timeout=timeout) as chunks:
            result = await model.ascore(pairs, pieces=chunks, **bodies.model_options(body))
        if fingerprint_suffix:
            result = replace(result, fingerprint=result.fingerprint + fingerprint_suffix)
        self._record(result, result.details, context)
        if body.run is not None:
            self.monitor.observe(body.run, body.step, context.idempotency_key, pairs, result)
        return result

    @contextmanager
    def _using(
        self, body: RequestOptions, context: RequestContext, suffix: str = ""
    ) -> Iterator[RewardModel]:
        """Finds the request's model, and holds off its reload or sleep until the block ends.

        It checks the model's fingerprint, which may be expected with `suffix`.
        """
        self.require_open()
        model, expected = self._lineup.choose(body.model), body.expect_fingerprint
        context.model, context.fingerprint = model.name, model.fingerprint + suffix
        self.readiness.require(model)
        if expected not in (None, model.fingerprint, context.fingerprint):
            message = f"{model.name} has fingerprint {context.fingerprint}, not {expected!r:.100}"
            raise ServiceError("fingerprint_mismatch", message)
        with self._lineup.in_use():
            yield model

    @asynccontextmanager
    async def _admit(
        self,
        model: RewardModel,
        items: Sequence[Any],
        context: RequestContext,
        shared: Mapping[str, Any] | None = None,
        timeout: float = 0.0,
    ) -> AsyncIterator[Chunks | None]:
        """Holds capacity for the items, each with the `shared` fields. Yields their chunks, if any."""
        self.check_count(items)
        model.check_candidates(len(items))
        tokens = await context.offload(lambda: token_estimate.of_items(items, shared, model.scores_alone))
        async with self.admission.admit(sum(tokens), timeout) as ticket:
            if any(pool.has_several_engines for pool in self._lineup.engines):
                prompts = [shared] if shared else items
                prompt_key.set(await context.offload(lambda: token_estimate.prompt_key(prompts)))
            if ticket.left <= ticket.reserved or len(items) == 1 or not model.scores_alone:
                yield None
            else:
                most = ticket.reserved // AT_ONCE
                each = await context.offload(lambda: token_estimate.divide(items, tokens, most))
                yield Chunks(each, lambda chunk: self.admission.advance(ticket, chunk.tokens))

    def _record(self, result: Result, details: Sequence[Mapping[str, Any]], context: RequestContext) -> None:
        context.timing = result.timing
        self.metrics.record_result(result, details)


def _refuse_run(body: RequestOptions, what: str) -> None:
    if body.run is not None:
        message = f"`run` monitors rewards, and {what} gives only a preference among candidates; leave it out"
        raise ServiceError("invalid_option", message)
