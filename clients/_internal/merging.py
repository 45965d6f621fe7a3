"""Merges concurrent calls of one pair into requests. One caller's failure does not affect the others."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from rewardserve.clients._encoding import EncodedPair, Fields, encode
from rewardserve.clients._internal.failures import about_items, is_transient
from rewardserve.clients._internal.session import Deadline, Session
from rewardserve.clients._internal.splitting import is_relative
from rewardserve.clients.errors import APIError, InvalidReply
from rewardserve.clients.schemas import ScoreReply

_ABOUT_OPTIONS = {"invalid_option", "unsupported", "model_required"}


@dataclass(slots=True)
class _MergedRequest:
    task: asyncio.Task[None]
    callers_left: int


@dataclass(eq=False, slots=True)
class _Caller:
    pair: EncodedPair
    options: Fields
    deadline: Deadline
    reply: asyncio.Future[ScoreReply]
    request: _MergedRequest | None = None


class Merger:
    """Merges the calls made in one turn of the loop, or while all slots were busy. It adds no delay."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[str, list[_Caller]] = {}
        self._requests: set[asyncio.Task[None]] = set()
        # All have the same timeout, so the oldest is due first and one timer serves them.
        self._by_age: dict[_Caller, None] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._latest_options: tuple[Fields | None, str] = (None, "")
        self._graded_in_groups: set[str | None] = set()
        """The models that would grade one caller's pair against another's, if they came in one request."""

    async def score(self, pair: EncodedPair, options: Fields, deadline: Deadline) -> ScoreReply:
        caller = _Caller(pair, options, deadline, self._loop.create_future())
        if not self._waiting:
            self._loop.call_soon(self._flush)
        self._waiting.setdefault(self._key(options), []).append(caller)
        self._by_age[caller] = None
        if self._timer is None and deadline.seconds is not None:
            self._timer = self._loop.call_later(deadline.seconds, self._expire)
        try:
            return await caller.reply
        finally:
            self._leave(caller)

    def _key(self, options: Fields) -> str:
        """Encodes the options, with a cache for the client's defaults, which most calls bring unchanged."""
        if options is not self._latest_options[0]:
            self._latest_options = (options, encode(options))
        return self._latest_options[1]

    def _leave(self, caller: _Caller) -> None:
        del self._by_age[caller]
        if self._timer and not self._by_age:
            self._timer.cancel()
            self._timer = None
        if caller.request:
            caller.request.callers_left -= 1
            if not caller.request.callers_left:
                caller.request.task.cancel()

    def _expire(self) -> None:
        self._timer = None
        for caller in self._by_age:
            if (remaining := caller.deadline.remaining()) > 0:
                self._timer = self._loop.call_later(remaining, self._expire)
                return
            _fail([caller], self._session.timeout_error(caller.deadline))

    def _flush(self) -> None:
        servers = self._session.servers
        while self._waiting and len(self._requests) < servers.slots:
            if callers := _still_waiting(self._waiting.pop(next(iter(self._waiting)))):
                for part in servers.split([caller.pair for caller in callers], callers[0].options):
                    self._start([callers[index] for index in part])
        if self._waiting:
            self._session.refresh_limits()  # There may be more replicas than are known.

    def _start(self, callers: Sequence[_Caller]) -> None:
        if not (callers := _still_waiting(callers)):
            return
        if callers[0].options.get("model") in self._graded_in_groups and _share_a_group(callers):
            for caller in callers:
                self._start([caller])
            return
        request = _MergedRequest(asyncio.create_task(self._send(callers)), len(callers))
        for caller in callers:
            caller.request = request
        self._requests.add(request.task)
        request.task.add_done_callback(self._ended)

    def _ended(self, request: asyncio.Task[None]) -> None:
        self._requests.remove(request)
        self._flush()

    async def _send(self, callers: Sequence[_Caller]) -> None:
        request = self._session.score_request([caller.pair for caller in callers], callers[0].options)
        latest = max((caller.deadline for caller in callers), key=lambda deadline: deadline.started)
        try:
            reply = await self._session.send(request, latest, retry_items=len(callers) == 1)
        except Exception as error:
            self._handle_error(callers, error)
        else:
            if len(callers) > 1 and _were_graded_together(callers, reply):
                self._graded_in_groups.add(callers[0].options.get("model"))
                return self._start(callers)
            for index, caller in enumerate(callers):
                if not caller.reply.done():
                    caller.reply.set_result(reply if len(callers) == 1 else _reply_for(reply, index))

    def _handle_error(self, callers: Sequence[_Caller], error: Exception) -> None:
        """Gives the error to the callers that it concerns, and sends the others' pairs again."""
        if len(callers) == 1 or not _may_be_about_some(error):
            _fail(callers, error)
        elif isinstance(error, APIError) and (
            named := {item.index: item for item in error.items if 0 <= item.index < len(callers)}
        ):
            for index, item in named.items():
                # The status is that of the worst item, so any other is sent alone to learn its own.
                if is_transient(error) or item.code != error.code:
                    self._start([callers[index]])
                else:
                    _fail([callers[index]], about_items(error, [item.model_copy(update={"index": 0})]))
            self._start([caller for index, caller in enumerate(callers) if index not in named])
        else:
            self._start(callers[: len(callers) // 2])
            self._start(callers[len(callers) // 2 :])


def _still_waiting(callers: Sequence[_Caller]) -> list[_Caller]:
    return [caller for caller in callers if not caller.reply.done()]


def _share_a_group(callers: Sequence[_Caller]) -> bool:
    return len({caller.pair.group for caller in callers}) < len(callers)


def _were_graded_together(callers: Sequence[_Caller], reply: ScoreReply) -> bool:
    return any(is_relative(details.model_extra) for details in reply.details) and _share_a_group(callers)


def _fail(callers: Sequence[_Caller], error: Exception) -> None:
    for caller in _still_waiting(callers):
        caller.reply.set_exception(error)


def _may_be_about_some(error: Exception) -> bool:
    if isinstance(error, APIError):
        return bool(error.items) or (
            error.status in (400, 413, 422, 500) and error.code not in _ABOUT_OPTIONS
        )
    return isinstance(error, InvalidReply)


def _reply_for(reply: ScoreReply, index: int) -> ScoreReply:
    details = reply.details[index]
    computed = round(reply.usage.computed_tokens * details.tokens / max(reply.usage.tokens, 1))
    return ScoreReply.model_validate(
        {
            "model": reply.model,
            "fingerprint": reply.fingerprint,
            "usage": {"tokens": details.tokens, "computed_tokens": computed},
            "scores": [reply.scores[index]],
            "details": [details],
        }
    )
