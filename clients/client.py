"""The synchronous and asynchronous clients. They share one core, and differ only in how they wait for it."""

import asyncio
import copy
from collections.abc import Callable, Coroutine, Iterable, Sequence, Sized
from concurrent.futures import Future
from typing import Any

from typing_extensions import Self, Unpack

from rewardserve.clients._encoding import CandidateLike, Fields, PairLike, TurnsLike, encode_pairs
from rewardserve.clients._internal import admin, background, endpoints, settings
from rewardserve.clients._internal.core import Core
from rewardserve.clients._internal.pins import Pins
from rewardserve.clients._internal.progress import OnProgress
from rewardserve.clients._internal.session import SharedState
from rewardserve.clients._internal.settings import AnyHTTP, ClientConfig
from rewardserve.clients.schemas import (
    CompareReply,
    ModelsReply,
    ReloadReply,
    RenderReply,
    RerankReply,
    ScoreReply,
    SleepReply,
    Weighting,
)
from rewardserve.clients.schemas import Options as Options

MOST_PAIRS_ENCODED_ON_THE_LOOP = 2048

_submitted: set[asyncio.Task[ScoreReply]] = set()
"""Keeps submitted tasks alive, since a loop holds them only weakly."""


class ClientSettings(Options, total=False):
    """The keyword arguments of `RewardClient`, which the trainer adapters pass on to it."""

    api_key: str | None
    admin_key: str | None
    timeout: float | None
    attempt_timeout: float
    startup_timeout: float
    batch_size: int
    concurrency: int | None
    allow_model_change: bool
    http_client: AnyHTTP | Callable[[], AnyHTTP] | None


class _BaseClient:
    _score_path = "/score"
    """A trainer adapter overrides this to score through that trainer's route."""

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        timeout: float | None = 3600.0,
        attempt_timeout: float = 600.0,
        startup_timeout: float = 10.0,
        batch_size: int = 256,
        concurrency: int | None = None,
        allow_model_change: bool = False,
        http_client: AnyHTTP | Callable[[], AnyHTTP] | None = None,
        **options: Unpack[Options],
    ) -> None:
        """Creates a client. It connects on first use.

        Args:
            url: One server's URL or several. The default is REWARDSERVE_URL, or else http://127.0.0.1:8000.
            api_key: The server's key. The default is REWARDSERVE_API_KEY.
            admin_key: The key for `reload`, `sleep` and `wake`. The default is REWARDSERVE_ADMIN_KEY.
            timeout: The seconds that a whole call may take, retries included, or None for no limit.
            attempt_timeout: The seconds of silence before a request is sent again. It doubles each time.
            startup_timeout: The seconds to keep trying URLs that have never answered this client.
            batch_size: The most pairs in one request, unless one group has more.
            concurrency: The most requests in flight. The default grows with the number of replicas.
            allow_model_change: Follow a model to a new fingerprint and log that, in place of `ModelChanged`.
            http_client: An httpx client, or a function that makes one, for TLS or proxy settings.
            options: Defaults for every call, such as `model`. `schemas.RequestOptions` describes them.
        """
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")
        config = ClientConfig(
            addresses=settings.addresses(url),
            api_key=settings.api_key(api_key),
            timeout=timeout,
            attempt_timeout=attempt_timeout,
            startup_timeout=startup_timeout,
            batch_size=batch_size,
            concurrency=concurrency,
            http_client=http_client,
            score_path=self._score_path,
            admin_key=settings.checked_key(admin_key, "admin"),
        )
        self._core = Core(config, SharedState(Pins(allow_model_change)))
        # Fingerprint pinning needs these two options, even if they were given in the URL.
        query = config.addresses[0].options.items()
        from_url = {name: value for name, value in query if name in ("model", "expect_fingerprint")}
        self._defaults: Fields = {**from_url, **_copy_given(options)}

    @property
    def url(self) -> str:
        """The servers' addresses, without passwords or query."""
        return ",".join(map(str, self._core.settings.addresses))

    @property
    def fingerprints(self) -> dict[str, str]:
        """The fingerprint of each model seen so far. Save it, and resume with `expect_fingerprint`."""
        return self._core.shared.pins.by_name()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url!r})"

    def _options(self, options: Options) -> Fields:
        return {**self._defaults, **_copy_given(options)} if options else self._defaults

    def _score(
        self, pairs: Iterable[PairLike], progress: bool | OnProgress, options: Options
    ) -> Coroutine[Any, Any, ScoreReply]:
        return self._core.score(encode_pairs(pairs), self._options(options), progress)


class RewardClient(_BaseClient):
    """A client that splits large calls, retries through restarts, and checks each model's fingerprint.

    A call that fails raises a `ClientError`. The client can be shared by threads, pickled, and used after
    a fork.
    """

    def score(
        self, pairs: Iterable[PairLike], *, progress: bool | OnProgress = False, **options: Unpack[Options]
    ) -> ScoreReply:
        """Scores each pair, and gives the reply's `scores` and `details` in input order.

        A pair is `(prompt, response)`, or a mapping of the fields of `schemas.Pair`. One bad pair raises
        `APIError` unless `on_error` is set. `progress` is True for a line on stderr, or a function that takes
        the number of pairs done and the total.
        """
        return background.wait_for(self._score(pairs, progress, options))

    def submit(
        self, pairs: Iterable[PairLike], *, progress: bool | OnProgress = False, **options: Unpack[Options]
    ) -> Future[ScoreReply]:
        """Starts `score` in the background, having read the pairs. Cancelling the future drops the work."""
        return background.submit(self._score(pairs, progress, options))

    def rerank(
        self,
        prompt: TurnsLike,
        responses: Iterable[CandidateLike],
        *,
        top_n: int | None = None,
        vote: Weighting | None = None,
        shared: Fields | None = None,
        **options: Unpack[Options],
    ) -> RerankReply:
        """Ranks responses to one prompt, and gives the best `top_n`, or all of them, as `results`.

        `vote` also holds a vote among their final answers, weighted in that way. `shared` holds pair fields
        that all candidates have, such as `tools`.
        """
        request = endpoints.rerank(prompt, responses, top_n, vote, shared, self._options(options))
        return background.wait_for(self._core.send(request))

    def compare(
        self,
        prompt: TurnsLike,
        a: CandidateLike,
        b: CandidateLike,
        *,
        shared: Fields | None = None,
        **options: Unpack[Options],
    ) -> CompareReply:
        """Gives `prob_a`, the probability that `a` is preferred to `b`. `shared` is as in `rerank`."""
        request = endpoints.compare(prompt, a, b, shared, self._options(options))
        return background.wait_for(self._core.send(request))

    def render(self, pairs: Iterable[PairLike], **options: Unpack[Options]) -> RenderReply:
        """Gives each pair's text and token ids, exactly as they would be scored."""
        return background.wait_for(self._core.render(encode_pairs(pairs), self._options(options)))

    def models(self) -> ModelsReply:
        """Describes the served models, the server's limits and how many replicas are up."""
        return background.wait_for(self._core.send(endpoints.models()))

    def runs(self) -> dict[str, Any]:
        """Gives the JSON of `GET /runs`, whose `runs` lists the monitored training runs, the latest first."""
        return background.wait_for(self._core.send(endpoints.json_object("/runs")))

    def run(self, name: str) -> dict[str, Any]:
        """Gives the JSON of `GET /runs/{name}`: one run's `warnings`, its `total` and its `series`."""
        return background.wait_for(self._core.send(endpoints.run(name)))

    def wait_until_ready(self, timeout: float | None = None) -> ModelsReply:
        """Waits until a server can score, by default for the client's `timeout`, and pins fingerprints."""
        return background.wait_for(self._core.wait_until_ready(timeout, self._defaults))

    def reload(self, *, pause: bool = False, follow: bool = False) -> ReloadReply:
        """Has every server read its settings and checkpoints again, and returns once it serves them.

        `pause` takes the old models off the device first, for when both do not fit. `follow` moves this
        client's pins to the new fingerprints. Otherwise a model that has changed raises `ModelChanged`.
        """
        return background.wait_for(self._core.reload(pause=pause, follow=follow))

    def sleep(self) -> SleepReply:
        """Has every server finish its calls and free its GPUs. Later calls wait for `wake`."""
        return background.wait_for(self._core.administer(admin.SLEEP))

    def wake(self) -> SleepReply:
        """Has every server take its GPUs back, and returns once it can score."""
        return background.wait_for(self._core.administer(admin.WAKE))

    def close(self) -> None:
        """Closes the connections. Calls that are still running fail, and a later call connects again."""
        background.wait_for(self._core.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncRewardClient(_BaseClient):
    """`RewardClient` for asyncio: the same methods, awaited. It can be used from several event loops."""

    async def score(
        self, pairs: Iterable[PairLike], *, progress: bool | OnProgress = False, **options: Unpack[Options]
    ) -> ScoreReply:
        """Scores each pair, in input order. See `RewardClient.score`."""
        if isinstance(pairs, Sized) and len(pairs) > MOST_PAIRS_ENCODED_ON_THE_LOOP:
            encoded = await asyncio.to_thread(encode_pairs, pairs)
            return await self._core.score(encoded, self._options(options), progress)
        return await self._score(pairs, progress, options)

    def submit(
        self, pairs: Iterable[PairLike], *, progress: bool | OnProgress = False, **options: Unpack[Options]
    ) -> asyncio.Task[ScoreReply]:
        """Reads the pairs now, and gives the task that scores them. Await the task, not this method."""
        task = asyncio.get_running_loop().create_task(self._score(pairs, progress, options))
        _submitted.add(task)
        task.add_done_callback(_submitted.discard)
        return task

    async def rerank(
        self,
        prompt: TurnsLike,
        responses: Iterable[CandidateLike],
        *,
        top_n: int | None = None,
        vote: Weighting | None = None,
        shared: Fields | None = None,
        **options: Unpack[Options],
    ) -> RerankReply:
        """Ranks responses to one prompt, best first. See `RewardClient.rerank`."""
        request = endpoints.rerank(prompt, responses, top_n, vote, shared, self._options(options))
        return await self._core.send(request)

    async def compare(
        self,
        prompt: TurnsLike,
        a: CandidateLike,
        b: CandidateLike,
        *,
        shared: Fields | None = None,
        **options: Unpack[Options],
    ) -> CompareReply:
        """Gives the probability that `a` is preferred to `b`. See `RewardClient.compare`."""
        return await self._core.send(endpoints.compare(prompt, a, b, shared, self._options(options)))

    async def render(self, pairs: Iterable[PairLike], **options: Unpack[Options]) -> RenderReply:
        """Gives each pair's text and token ids, exactly as they would be scored."""
        return await self._core.render(encode_pairs(pairs), self._options(options))

    async def models(self) -> ModelsReply:
        """Describes the served models, the server's limits and how many replicas are up."""
        return await self._core.send(endpoints.models())

    async def runs(self) -> dict[str, Any]:
        """Lists the monitored training runs. See `RewardClient.runs`."""
        return await self._core.send(endpoints.json_object("/runs"))

    async def run(self, name: str) -> dict[str, Any]:
        """Gives one run's warnings and statistics. See `RewardClient.run`."""
        return await self._core.send(endpoints.run(name))

    async def wait_until_ready(self, timeout: float | None = None) -> ModelsReply:
        """Waits until a server can score, by default for the client's `timeout`, and pins fingerprints."""
        return await self._core.wait_until_ready(timeout, self._defaults)

    async def reload(self, *, pause: bool = False, follow: bool = False) -> ReloadReply:
        """Has every server read its settings and checkpoints again. See `RewardClient.reload`."""
        return await self._core.reload(pause=pause, follow=follow)

    async def sleep(self) -> SleepReply:
        """Has every server finish its calls and free its GPUs. See `RewardClient.sleep`."""
        return await self._core.administer(admin.SLEEP)

    async def wake(self) -> SleepReply:
        """Has every server take its GPUs back, and returns once it can score."""
        return await self._core.administer(admin.WAKE)

    async def close(self) -> None:
        """Closes this event loop's connections. Its running calls fail, and a later call connects again."""
        await self._core.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _copy_given(options: Options) -> dict[str, Any]:
    """Copies the options, so that the caller may change its own. None means unset, except for `on_error`."""
    return {
        name: value if isinstance(value, str | int) else copy.deepcopy(value)
        for name, value in options.items()
        if value is not None or name == "on_error"
    }
