"""The two clients. They differ only in how they wait for a reply."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypedDict

import httpx
from typing_extensions import Self, Unpack

from rewardserve.clients import calls
from rewardserve.clients.calls import Call, Candidate, Fields, PairLike, Reply, Turns
from rewardserve.clients.errors import ConnectionFailed
from rewardserve.clients.schemas import (
    CompareReply,
    ModelsReply,
    OnError,
    Reasoning,
    RenderReply,
    RerankReply,
    ScoreReply,
    SpecialTokens,
    Truncation,
    Weighting,
)

DEFAULT_URL = "http://127.0.0.1:8000"
CONNECT_SECONDS = 5.0


class Options(TypedDict, total=False):
    model: str
    truncation: Truncation
    special_tokens: SpecialTokens
    reasoning: Reasoning
    on_error: OnError
    expect_fingerprint: str
    aggregate: str
    weights: dict[str, float]
    profile: str
    per_token: bool


class _Client:
    def __init__(self, url: str | None, api_key: str | None, timeout: float | None, options: Options) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")
        self.url = url or os.environ.get("REWARDSERVE_URL") or DEFAULT_URL
        self._base = httpx.URL(self.url)
        if self._base.scheme not in ("http", "https"):
            raise ValueError(f"url must start with http:// or https://, not {self.url!r}")
        self._headers = {"content-type": "application/json"}
        if api_key := api_key or os.environ.get("REWARDSERVE_API_KEY"):
            self._headers["authorization"] = f"Bearer {api_key}"
        self._timeout = httpx.Timeout(timeout, connect=min(timeout or CONNECT_SECONDS, CONNECT_SECONDS))
        self._options = options

    def _request(self, http: httpx.Client | httpx.AsyncClient, call: Call[Reply]) -> httpx.Request:
        url = self._base.copy_with(path=self._base.path.rstrip("/") + call.path)
        content = None if call.body is None else json.dumps({**self._options, **call.body}, allow_nan=False)
        method = "GET" if content is None else "POST"
        return http.build_request(method, url, content=content, headers=self._headers, timeout=self._timeout)

    @contextmanager
    def _connection_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx.RequestError as error:
            raise ConnectionFailed(f"no reply from {self._base.netloc.decode()}: {error!r}") from error


class RewardClient(_Client):
    """Calls a rewardserve server. Options given here apply to every call that does not set its own."""

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float | None = 600.0,
        http_client: httpx.Client | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(url, api_key, timeout, options)
        self._http = http_client or httpx.Client()

    def score(self, pairs: Iterable[PairLike], **options: Unpack[Options]) -> ScoreReply:
        """Scores each `(prompt, response)` or pair object, in input order."""
        return self._send(calls.score(pairs, options))

    def rerank(
        self,
        prompt: Turns,
        responses: Iterable[Candidate],
        *,
        top_n: int | None = None,
        vote: Weighting | None = None,
        shared: Fields | None = None,
        **options: Unpack[Options],
    ) -> RerankReply:
        """Ranks the responses, best first. `shared` holds pair fields that they all have, such as `tools`."""
        return self._send(calls.rerank(prompt, responses, top_n, vote, shared, options))

    def compare(
        self,
        prompt: Turns,
        a: Candidate,
        b: Candidate,
        *,
        shared: Fields | None = None,
        **options: Unpack[Options],
    ) -> CompareReply:
        """Gives the probability that `a` is preferred to `b`."""
        return self._send(calls.compare(prompt, a, b, shared, options))

    def render(self, pairs: Iterable[PairLike], **options: Unpack[Options]) -> RenderReply:
        """Gives each pair's text and token ids, exactly as they would be scored."""
        return self._send(calls.render(pairs, options))

    def models(self) -> ModelsReply:
        return self._send(calls.models())

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, call: Call[Reply]) -> Reply:
        with self._connection_errors():
            return call.read(self._http.send(self._request(self._http, call)))


class AsyncRewardClient(_Client):
    """`RewardClient` for asyncio: the same methods, awaited."""

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float | None = 600.0,
        http_client: httpx.AsyncClient | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(url, api_key, timeout, options)
        self._http = http_client or httpx.AsyncClient()

    async def score(self, pairs: Iterable[PairLike], **options: Unpack[Options]) -> ScoreReply:
        return await self._send(calls.score(pairs, options))

    async def rerank(
        self,
        prompt: Turns,
        responses: Iterable[Candidate],
        *,
        top_n: int | None = None,
        vote: Weighting | None = None,
        shared: Fields | None = None,
        **options: Unpack[Options],
    ) -> RerankReply:
        return await self._send(calls.rerank(prompt, responses, top_n, vote, shared, options))

    async def compare(
        self,
        prompt: Turns,
        a: Candidate,
        b: Candidate,
        *,
        shared: Fields | None = None,
        **options: Unpack[Options],
    ) -> CompareReply:
        return await self._send(calls.compare(prompt, a, b, shared, options))

    async def render(self, pairs: Iterable[PairLike], **options: Unpack[Options]) -> RenderReply:
        return await self._send(calls.render(pairs, options))

    async def models(self) -> ModelsReply:
        return await self._send(calls.models())

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _send(self, call: Call[Reply]) -> Reply:
        with self._connection_errors():
            return call.read(await self._http.send(self._request(self._http, call)))
