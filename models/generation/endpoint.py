"""Generates through an OpenAI-compatible API."""

import asyncio
import logging
import os
import random
import re
import threading
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

import httpx

from rewardserve.models.checkpoints.digests import digest_of
from rewardserve.models.core.errors import ItemError, LoadError, RequestError, UnavailableError
from rewardserve.models.core.pairs import Message
from rewardserve.models.generation.base import (
    Completion,
    EndpointSettings,
    GenerationSettings,
    Generator,
    Prompt,
    SampleRequest,
    SampleResult,
)
from rewardserve.models.generation.hosts import Host, best_of
from rewardserve.models.generation.in_flight import InFlight
from rewardserve.models.generation.wire import Reply, RequestFormat

logger = logging.getLogger(__name__)

_ATTEMPTS = 3
_ATTEMPTS_WHILE_OTHERS_SUCCEED = 30
"""A rate limit lets some requests through. Failing the call then would only spend the quota on them again."""
_FIRST_PAUSE_SECONDS = 0.5
_CONNECT_SECONDS = 10.0
_HARMLESS_QUESTION: Prompt = [{"role": "user", "content": "Reply with the word OK."}]
_SPECIAL_TOKEN_START = re.compile(
    r"<(?=[|\uff5c][^<>\s]{1,64}>|\w{1,64}\|>|/?s>|<?/?SYS>|[be]os>|(?:start|end)_of_turn>)"
    r"|\[(?=/?(?:INST|SYSTEM_PROMPT)\])"
)


class EndpointGenerator(Generator):
    """Runs its own event loop, so that all callers share one pool of connections and one limit.

    A sample fails by itself only if the endpoint refuses its prompt. Any other failure is an outage.
    Identical requests in flight are sent once. A question's samples differ in their seeds, so each is sent.
    """

    probe_tokens = 16
    """Some of OpenAI's models refuse a lower limit."""

    def __init__(self, settings: GenerationSettings, also_stop_at: Collection[int] = ()) -> None:
        super().__init__(settings)
        self._key = api_key(settings)
        self._format = RequestFormat(settings, sorted(also_stop_at))
        self._checking_format = asyncio.Lock()
        self._hosts = [Host(url) for url in settings.urls]
        self._in_flight = InFlight[SampleResult]()
        self._successes = 0
        self._client = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=settings.endpoint_concurrency * len(self._hosts)),
        )
        self._slots = asyncio.Semaphore(settings.endpoint_concurrency)
        self._accepting = threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="rewardserve-endpoint", daemon=True
        )
        self._thread.start()

    def submit(self, requests: Sequence[SampleRequest]) -> list[Future[SampleResult]]:
        with self._accepting:
            if self._loop.is_closed():
                raise RequestError("closed", "this model has been closed")
            return [
                asyncio.run_coroutine_threadsafe(self._complete_once(one), self._loop) for one in requests
            ]

    def close(self) -> None:
        with self._accepting:
            if self._loop.is_closed():
                return
            asyncio.run_coroutine_threadsafe(self._drain(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _drain(self) -> None:
        await asyncio.gather(*(asyncio.all_tasks() - {asyncio.current_task()}), return_exceptions=True)
        await self._client.aclose()

    async def _complete_once(self, request: SampleRequest) -> SampleResult:
        key = digest_of([request.prompt, request.max_new_tokens, request.seed])
        result, is_repeat = await self._in_flight.join(key, partial(self._complete, request))
        return replace(result, is_shared=is_repeat) if isinstance(result, Completion) else result

    async def _complete(self, request: SampleRequest) -> SampleResult:
        broken: dict[Host, str] = {}
        while True:
            used = self._format
            try:
                host, reply = await self._send(
                    request, used, [one for one in self._hosts if one not in broken]
                )
            except UnavailableError as error:
                problems = "; at another URL, ".join([error.message, *broken.values()])
                raise UnavailableError(error.code, problems, error.retry_after) from None
            if reply.completion:
                return reply.completion
            try:
                if not reply.blames_the_input:
                    await self._require_accepted_format(request, used, host)
            except UnavailableError as error:
                self._rest(host, str(error))
                broken[host] = error.message
                if len(broken) == len(self._hosts):
                    raise
            else:
                if self._format is used:
                    return self._refusal(reply)

    async def _require_accepted_format(self, refused: SampleRequest, used: RequestFormat, host: Host) -> None:
        """Asks a harmless question, as some APIs give a bad key or setting the status of a bad input.

        If the host takes it only in another format, that one is used from now on.
        """
        prompt = refused.prompt[:1] if isinstance(refused.prompt[0], int) else _HARMLESS_QUESTION
        async with self._checking_format:
            if self._format is not used:
                return
            trying = used
            while True:
                _, reply = await self._send(replace(refused, prompt=prompt), trying, [host])
                if reply.completion:
                    break
                if (adapted := trying.adapted_to(reply.text)) == trying:
                    raise UnavailableError("endpoint_failed", f"the endpoint {self._problem(reply)}")
                trying = adapted
            if used.takes_temperature and not trying.takes_temperature:
                logger.warning("%s takes no temperature, so it uses its own", self.settings.endpoint_model)
            self._format = trying

    async def _send(
        self, request: SampleRequest, request_format: RequestFormat, hosts: Sequence[Host]
    ) -> tuple[Host, Reply]:
        """Returns a reply that has a sample or may be about the input, trying again through short outages."""
        failures, successes, left = 0, self._successes, list(hosts)
        problems: dict[Host, str] = {}
        for attempt in range(1, _ATTEMPTS_WHILE_OTHERS_SUCCEED + 1):
            replies = await self._post_until_answered(request, request_format, left)
            for host, reply in replies.items():
                if reply.is_answer or (failures == _ATTEMPTS - 1 and reply.crashed_on_the_input):
                    return host, reply
            problems |= {host: self._problem(reply) for host, reply in replies.items()}
            left = [host for host, reply in replies.items() if self._may_pass(reply)]
            reply = min(replies.values(), key=lambda one: (one.needs_operator, one.retry_after or 0))
            is_rate_limit = any(one.status == 429 for one in replies.values())
            failures = 1 if is_rate_limit and self._successes > successes else failures + 1
            successes = self._successes
            if not left or failures == _ATTEMPTS:
                break
            if reply.retry_after is None:
                await asyncio.sleep(_FIRST_PAUSE_SECONDS * attempt * random.uniform(0.5, 1))
        message = "the endpoint " + "; at another URL, it ".join(dict.fromkeys(problems.values()))
        if reply.needs_operator:
            raise UnavailableError("endpoint_failed", message)
        raise UnavailableError("endpoint_unavailable", f"at attempt {attempt}, {message}", reply.retry_after)

    async def _post_until_answered(
        self, request: SampleRequest, request_format: RequestFormat, hosts: Sequence[Host]
    ) -> dict[Host, Reply]:
        """Sends to one host after another, until one answers or all have failed."""
        route, body = request_format.route_and_body(request)
        replies: dict[Host, Reply] = {}
        async with self._slots:
            while untried := [host for host in hosts if host not in replies]:
                host = best_of(untried)
                reply = replies[host] = await self._post(host, route, body)
                if reply.is_answer:
                    if reply.completion:
                        host.answered()
                        self._successes += 1
                    break
                self._rest(host, self._problem(reply), reply.retry_after if self._may_pass(reply) else None)
        return replies

    async def _post(self, host: Host, route: str, body: dict[str, Any]) -> Reply:
        url, seconds = f"{host.url.rstrip('/')}/{route}", self.settings.endpoint_timeout
        try:
            with host.sending():
                while (wait := host.paused_until - time.monotonic()) > 0:
                    await asyncio.sleep(wait)
                return Reply.of(await asyncio.wait_for(self._client.post(url, json=body), seconds))
        except httpx.HTTPError as error:
            return Reply(None, f"could not be reached ({type(error).__name__})")
        except asyncio.TimeoutError:
            return Reply(None, f"did not answer within {seconds} s", timed_out=True)

    def _rest(self, host: Host, problem: str, pause: float | None = None) -> None:
        if len(self._hosts) > 1 and not host.is_failing:
            logger.warning("the other URLs take the share of %s, for now: %s", host.url, problem)
        host.failed(pause or 0.0)

    def _may_pass(self, failure: Reply) -> bool:
        """Tells whether the host is worth asking again, within the time that an attempt may take."""
        is_long_wait = (failure.retry_after or 0) > self.settings.endpoint_timeout
        return not (failure.needs_operator or failure.timed_out or is_long_wait)

    def _refusal(self, reply: Reply) -> ItemError:
        who = (
            "the endpoint's content filter blocked the question: it" if reply.is_filtered else "the endpoint"
        )
        return ItemError("endpoint_refused", f"{who} {self._problem(reply, key_is_good=True)}")

    def _problem(self, reply: Reply, key_is_good: bool = False) -> str:
        if reply.status is None:
            return reply.text
        if reply.status in (401, 403):  # Such replies often quote part of the key.
            advice = "" if key_is_good else "; check the key in the variable that api_key_env names"
            return f"answered {reply.status}{advice}"
        text = reply.text.replace(self._key, "[key]") if self._key else reply.text
        what = "with no OpenAI-style completion" if reply.status == 200 else reply.status
        return f"answered {what}: {text[:300]}"


def api_key(settings: EndpointSettings) -> str | None:
    if settings.api_key_env is None:
        return None
    key = os.environ.get(settings.api_key_env, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise LoadError("the environment variable that api_key_env names is not set to a usable key")
    return key


def defused(messages: Sequence[Message]) -> tuple[list[Message], list[str]]:
    """Breaks up the well-known forms of special token, since an endpoint tokenizes for itself."""
    safe = [{**one, "content": _SPECIAL_TOKEN_START.sub("\\g<0>\u200b", one["content"])} for one in messages]
    warning = "the content spells a special token, which a zero-width space now breaks up"
    return safe, [] if safe == list(messages) else [warning]
