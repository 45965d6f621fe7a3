"""`RewardModel`, the public face of a loaded model: it checks a call, runs the pipeline, and replies."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial, wraps
from typing import Any, TypeVar, cast

from typing_extensions import Unpack

from rewardserve.models.core.errors import ItemError, RequestError, ScoringError
from rewardserve.models.core.options import COMMON_OPTIONS, CallOptions, OptionSet
from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.pooling import Pooled, Pooling, PoolingInput
from rewardserve.models.core.records import Count
from rewardserve.models.core.results import Comparison, Ranked, Ranking, RenderedInput, Rendering, Scores
from rewardserve.models.core.validation import unknown_keys
from rewardserve.models.engine.backbone import Backbone
from rewardserve.models.kinds import kind_fields, option_names
from rewardserve.models.kinds.base.kind import Reward
from rewardserve.models.kinds.base.scorer import Scorer
from rewardserve.models.kinds.base.turn_scorer import TurnScorer, refuse_per_turn
from rewardserve.models.pipeline import Pipeline
from rewardserve.models.runtime.call import Call
from rewardserve.models.runtime.chunks import Chunks
from rewardserve.models.runtime.resources import Resources
from rewardserve.models.voting import Weighting, answer_of, count_votes

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Coroutine[Any, Any, Any]])
Fields = Mapping[str, Any]
Turns = str | Sequence[Fields]
"""A string, or a list of chat messages."""
PairLike = tuple[Turns, Turns] | Fields
Candidate = Turns | Fields


class CompareOptions(CallOptions, total=False):
    """The keywords of `compare`."""

    shared: Fields | None


class RerankOptions(CompareOptions, total=False):
    """The keywords of `rerank`."""

    top_n: int | None
    vote: Weighting | None


@dataclass(frozen=True)
class _RankingOptions(OptionSet):
    top_n: Count | None
    vote: Weighting | None


def _keeping_awake(method: Method) -> Method:
    """Refuses a call to a model that is closed or asleep, and makes `sleep` wait for any other."""

    @wraps(method)
    async def call(model: "RewardModel", /, *arguments: Any, **keywords: Any) -> Any:
        if model._closed:
            raise RequestError("closed", f"the model {model.name} has been closed")
        with model.resources.in_use():
            return await method(model, *arguments, **keywords)

    return cast(Method, call)


class RewardModel:
    """A reward model in this process, as `load` returns it. Many threads and event loops may share it.

    Options that a call leaves out come from the model's `defaults`. A call that cannot be answered raises
    RequestError. One with bad items raises ScoringError, unless `on_error` gives them None or a number.
    An outage, such as of a judge's endpoint, raises UnavailableError whatever `on_error` is.
    """

    def __init__(self, scorer: Scorer) -> None:
        self.name = scorer.name
        self.fingerprint = scorer.fingerprint
        """A digest of all that decides the scores. Two models with the same one give the same scores."""
        self.defaults = scorer.defaults
        self._scorer = scorer
        self._kind = scorer.kind
        self._parse = partial(Pair.parse, kind_fields=kind_fields())
        self._closed = False

    def score(self, pairs: Iterable[PairLike], **options: Unpack[CallOptions]) -> Scores:
        """Scores each pair, given as a `(prompt, response)` tuple or as a mapping of pair fields."""
        return _wait_for(self.ascore(pairs, **options))

    def rerank(
        self, prompt: Turns, responses: Iterable[Candidate], **options: Unpack[RerankOptions]
    ) -> Ranking:
        """Ranks the responses to one prompt, best first.

        `top_n` keeps only the best few. `vote` adds a vote among the final answers of all the responses.
        `shared` holds pair fields, such as a `reference`, that go with every response.
        """
        return _wait_for(self.arerank(prompt, responses, **options))

    def compare(
        self, prompt: Turns, a: Candidate, b: Candidate, **options: Unpack[CompareOptions]
    ) -> Comparison:
        """Gives the probability that `a` is the better response. A bad response always fails the call."""
        return _wait_for(self.acompare(prompt, a, b, **options))

    def render(self, pairs: Iterable[PairLike], **options: Unpack[CallOptions]) -> Rendering:
        """Shows the exact text and token ids that the model would read for each pair."""
        return _wait_for(self.arender(pairs, **options))

    @_keeping_awake
    async def ascore(
        self, pairs: Iterable[PairLike], *, pieces: Chunks | None = None, **options: Unpack[CallOptions]
    ) -> Scores:
        """Does `score` on an event loop. A server passes `pieces` to run a large call a chunk at a time."""
        call = self._begin("score", options)
        scorer = self._scorer_for(call)
        pipeline = Pipeline(scorer, _listed(pairs, "pairs"), self._parse, call)
        rewards = await pipeline.run(scorer.score, pieces)
        scores = [_score_of(reward, call) for reward in rewards]
        return Scores(**self._summary(call), scores=scores, details=[*map(_details_of, rewards)])

    @_keeping_awake
    async def arerank(
        self,
        prompt: Turns,
        responses: Iterable[Candidate],
        *,
        top_n: int | None = None,
        vote: Weighting | None = None,
        shared: Fields | None = None,
        pieces: Chunks | None = None,
        **options: Unpack[CallOptions],
    ) -> Ranking:
        """Does `rerank` on an event loop."""
        _RankingOptions(top_n, vote)
        call = self._begin("rerank", options)
        candidates, parse = _listed(responses, "responses"), self._candidate_parser(prompt, shared)
        self.check_candidates(len(candidates))
        scorer = self._scorer_for(call)
        rewards = await Pipeline(scorer, candidates, parse, call).run(scorer.rank, pieces)
        order = sorted(range(len(rewards)), key=lambda index: _rank_key(rewards[index]))
        results = [Ranked(at, _score_of(rewards[at], call), _details_of(rewards[at])) for at in order]
        if vote is None:
            return Ranking(**self._summary(call), results=results[:top_n])
        voters = [candidates[at] for at in order if isinstance(rewards[at], Reward)]
        answers = await call.tokenize(lambda voter: answer_of(parse(voter)), voters)
        for place, answer in enumerate(answers):  # Failures are ranked last.
            results[place] = replace(results[place], details={**results[place].details, "answer": answer})
        return Ranking(**self._summary(call), results=results[:top_n], votes=count_votes(results, vote))

    @_keeping_awake
    async def acompare(
        self,
        prompt: Turns,
        a: Candidate,
        b: Candidate,
        *,
        shared: Fields | None = None,
        **options: Unpack[CallOptions],
    ) -> Comparison:
        """Does `compare` on an event loop."""
        call = self._begin("compare", options)
        if options.get("per_turn"):
            raise refuse_per_turn("compare", "it gives no scores")
        preference = await Pipeline(
            self._scorer, [a, b], self._candidate_parser(prompt, shared), call
        ).compare()
        return Comparison(**self._summary(call), prob_a=preference.prob_a, details=preference.details)

    @_keeping_awake
    async def arender(
        self, pairs: Iterable[PairLike], *, pieces: Chunks | None = None, **options: Unpack[CallOptions]
    ) -> Rendering:
        """Does `render` on an event loop."""
        call = self._begin(None, options)
        pipeline = Pipeline(self._scorer, _listed(pairs, "pairs"), self._parse, call)
        inputs = [
            RenderedInput("", [], _details_of(each)) if isinstance(each, ItemError) else each
            for each in await pipeline.run(self._scorer.render, pieces)
        ]
        call.tokens = sum(len(each.token_ids) for each in inputs)
        return Rendering(**self._summary(call), inputs=inputs)

    @_keeping_awake
    async def apool(self, inputs: Sequence[PoolingInput], *, pieces: Chunks | None = None) -> Pooling:
        """Gives the head's own outputs, with no recipe or transform. The server's drop-in routes use it."""

        async def pool(indices: Sequence[int], call: Call) -> list[Pooled]:
            try:
                return await self._kind.pool([inputs[at] for at in indices], call)
            except ScoringError as error:
                raise ScoringError({indices[at]: each for at, each in error.items.items()}) from None

        call = self._begin(None, {})
        outputs = await (pieces.run(pool, call) if pieces else pool(range(len(inputs)), call))
        return Pooling(**self._summary(call), outputs=outputs)

    @_keeping_awake
    async def aprobe(self) -> None:
        """Raises RewardError unless the model can answer a tiny call."""
        await self._kind.probe(self._begin(None, {"on_error": "fail"}))

    def describe(self) -> dict[str, Any]:
        """Returns the model's entry in `/models`: its kind, settings, abilities and notes."""
        placement = self._kind.settings.placement
        return {
            "name": self.name,
            "fingerprint": self.fingerprint,
            **self._kind.describe(),
            "can": list(self._kind.can),
            "takes_options": list(self._kind.takes_options),
            "defaults": self.defaults.given(),
            "transforms": [each.as_setting() for each in self._scorer.transforms],
            "placement": placement and asdict(placement),
        }

    def check_candidates(self, count: int) -> None:
        """Raises RequestError if the model cannot rank so many responses in one call."""
        if (most := self._kind.max_candidates) is not None and count > most:
            message = f"{self._kind} ranks at most {most} responses (max_candidates), not {count}"
            raise RequestError("too_large", message)

    @property
    def backbones(self) -> Sequence[Backbone]:
        """The transformer backbones that the model runs on."""
        return tuple(self._kind.backbones)

    @property
    def resources(self) -> Resources:
        """The weights and models that this one shares with those loaded beside it."""
        return self._kind.resources

    @property
    def scores_alone(self) -> bool:
        """True if each item's result is independent of the others, so that a call can be run in chunks."""
        return "score" in self._kind.can

    def sleep(self) -> None:
        """Frees the device for other work, once the calls in progress have finished.

        The weights move to host memory, or from there to a temporary file. Until `wake`, calls raise
        UnavailableError, on this model and on those that were loaded with it. On an event loop that is
        scoring, run it with `asyncio.to_thread`.
        """
        self.resources.sleep()

    def wake(self) -> None:
        """Brings the weights back. If they do not fit, it raises LoadError and the model stays asleep."""
        self.resources.wake()

    def close(self) -> None:
        """Frees the model. An ensemble or hybrid that has it as a member keeps it loaded."""
        if not self._closed:
            self._closed = True
            self._scorer.release()

    def __enter__(self) -> "RewardModel":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _begin(self, action: str | None, options: Fields) -> Call:
        if action is not None and action not in self._kind.can:
            raise self._kind.refusal(action)
        call = Call(self.defaults.choose(**options))
        others = [name for name in options if name not in (*COMMON_OPTIONS, *self._kind.takes_options)]
        if others and (message := unknown_keys(others, option_names(), "option")):
            raise RequestError("invalid_option", message)
        self._kind.validate_options(call.options)
        if call.options.per_turn and not self.scores_alone:
            raise refuse_per_turn(self._kind, "it only compares responses")
        return call

    def _scorer_for(self, call: Call) -> Scorer:
        return TurnScorer(self._scorer) if call.options.per_turn else self._scorer

    def _candidate_parser(self, prompt: Turns, shared: Fields | None) -> Callable[[Candidate], Pair]:
        def parse(candidate: Candidate) -> Pair:
            fields = candidate if isinstance(candidate, Mapping) else {"response": candidate}
            given = {name: value for name, value in fields.items() if value is not None}
            if given.get("prompt", prompt) != prompt:
                raise ItemError(
                    "invalid_pair", "a candidate answers the common prompt, and cannot have its own"
                )
            # A null counts as absent, but its name is still checked.
            return self._parse({**fields, **(shared or {}), **given, "prompt": prompt})

        return parse

    def _summary(self, call: Call) -> dict[str, Any]:
        return {
            "model": self.name,
            "fingerprint": self.fingerprint,
            "usage": call.usage,
            "timing": call.timing,
        }


def _score_of(reward: Reward | ItemError, call: Call) -> float | None:
    if isinstance(reward, Reward):
        return reward.score
    return None if call.options.on_error is None else float(call.options.on_error)


def _details_of(reward: Reward | ItemError) -> dict[str, Any]:
    if isinstance(reward, Reward):
        return reward.details
    error = {"code": reward.code, "message": reward.message}
    return {"tokens": 0, "truncated_tokens": 0, "warnings": [], "error": error}


def _rank_key(reward: Reward | ItemError) -> tuple[bool, float, float]:
    """Sorts failures last. Scores that an activation or a clip has made equal go by their raw values."""
    return (False, -reward.score, -reward.raw) if isinstance(reward, Reward) else (True, 0.0, 0.0)


def _listed(items: Iterable[T], name: str) -> list[T]:
    if isinstance(items, list):
        return items.copy()
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise RequestError("invalid_request", f"{name} must be a list, not {type(items).__name__}")
    return list(items)


def _wait_for(work: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine on a loop and thread of its own, since a notebook's loop is already running."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)
    try:
        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(loop.run_until_complete, task).result()
            finally:
                loop.call_soon_threadsafe(task.cancel)  # After Ctrl-C, drop what is still queued.
    finally:
        loop.close()
