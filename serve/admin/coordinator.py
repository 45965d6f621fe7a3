"""Carries out admin calls, one at a time, by publishing plans and having every process follow them."""

import asyncio
import logging
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from rewardserve.clients.schemas import ReloadReply, SleepReply
from rewardserve.models.core.errors import LoadError
from rewardserve.serve.admin.plan import PING, Follow, Members, PlanStore, Report, Stage, Version
from rewardserve.serve.admin.source import SettingsSource
from rewardserve.serve.errors import ServiceError
from rewardserve.serve.rpc import SILENT_SECONDS, RpcAddress, RpcClient, Unreachable

logger = logging.getLogger(__name__)

Action = Literal["sleep", "wake", "reload", "reload with a pause"]
Outcome = SleepReply | ServiceError

PING_SECONDS = 5.0
_REMEMBERED_CALLS = 256
_NO_ROOM = ("does not fit", "out of memory")
"""Our own errors have the first phrase, and torch's the second."""
_WITH_A_PAUSE = 'To swap them with a pause, during which calls get status 503, reload with {"pause": true}.'


class Coordinator:
    """The one writer of the plan. All that it knows is in the store, so its replacement can take over."""

    def __init__(
        self, source: SettingsSource, plans: PlanStore, engines: Mapping[str, Members], front_ends: Members
    ) -> None:
        """`engines` has the processes of each deployment of engines, by its name."""
        self._source, self._plans = source, plans
        self._engines = {f"the deployment {name}": members for name, members in engines.items()}
        self._front_ends = {"the deployment that answers HTTP": front_ends}
        self._calls: dict[tuple[str, Action], asyncio.Task[Outcome]] = {}
        self._turn = asyncio.Lock()

    async def start(self) -> None:
        """Ends whatever an earlier coordinator left half done."""
        self._plan = await asyncio.to_thread(self._plans.read)
        if self._plan.number:
            self._recovering = asyncio.create_task(self._take_over())
        else:
            await self._store()  # It tells a replacement that there has been a coordinator before.

    def outcome(self, key: str, action: Action) -> Outcome | None:
        """Begins the action, unless a call with this key has. Returns None until it has ended."""
        if (key, action) not in self._calls:
            for old in [each for each, task in self._calls.items() if task.done()][:-_REMEMBERED_CALLS]:
                del self._calls[old]
            self._calls[key, action] = asyncio.create_task(self._carry_out(action))
        task = self._calls[key, action]
        return task.result() if task.done() else None

    async def _carry_out(self, action: Action) -> Outcome:
        reload = partial(self._reload, pause=action == "reload with a pause")
        work, code = {"sleep": (self._sleep, "sleep_failed"), "wake": (self._wake, "wake_failed")}.get(
            action, (reload, "reload_failed")
        )
        async with self._turn:
            try:
                return await work()
            except ServiceError as error:
                return ServiceError(error.code, error.message)
            except Exception:
                logger.exception("an admin call failed")
                await self._recover()
                # It must not be retryable, as a retry would be given this same outcome.
                return ServiceError(code, "the call failed, and the collector's log has the cause")

    async def _take_over(self) -> None:
        async with self._turn:
            await self._recover()

    async def _recover(self) -> None:
        try:
            await self._settle(asleep=self._plan.refusal == "asleep")
        except Exception:
            logger.exception("an admin call that was cut short could not be undone")

    async def _sleep(self) -> SleepReply:
        reports = await self._offload("asleep")
        if errors := _errors(reports):
            await self._settle(asleep=False)
            raise ServiceError("sleep_failed", f"the server stays awake: {errors[0]}")
        return self._state(reports)

    async def _wake(self) -> SleepReply:
        if self._plan.offloaded and (errors := _errors(await self._restore())):
            await self._settle(asleep=True)
            raise ServiceError("wake_failed", f"the server stays asleep: {errors[0]}")
        return self._state(await self._publish(refusal=None))

    async def _reload(self, *, pause: bool) -> ReloadReply:
        asleep = self._plan.refusal == "asleep"
        try:
            catalog = await asyncio.to_thread(self._source.read)
            needs_restart = self._source.needs_restart(catalog)
        except LoadError as error:
            raise _reload_error(str(error), may_pause=False) from None
        version = Version(secrets.token_hex(8), catalog)
        try:
            if pause and not asleep and (errors := _errors(await self._offload("reloading"))):
                raise LoadError(errors[0])
            await self._stage(version, self._engines)
            staged = await self._stage(version, self._front_ends)
        except LoadError as error:
            await self._settle(asleep)
            raise _reload_error(str(error), may_pause=not (pause or asleep)) from None
        reports = await self._publish(version=version, offloaded=asleep)
        if self._plan.refusal == "reloading":
            reports = await self._publish(refusal=None)
        old, new = staged.serving, staged.staged
        return ReloadReply(
            **dict(self._state(reports)),
            fingerprints=dict(new),
            added=[name for name in new if name not in old],
            changed=[name for name in new if old.get(name, new[name]) != new[name]],
            removed=[name for name in old if name not in new],
            needs_restart=needs_restart,
            notes=_errors(reports),
        )

    async def _stage(self, version: Version, deployments: Mapping[str, Members]) -> Report:
        """Has every process load the version, or raises LoadError.

        A process that is lost meanwhile fails the reload only if none of its peers has loaded the version.
        Otherwise the version is known to be good, and the replacement will start with it.
        """
        asked = await asyncio.gather(*(_ask(members, Stage(version)) for members in deployments.values()))
        for name, reports in zip(deployments, asked, strict=True):
            if errors := _errors(reports):
                raise LoadError(errors[0])
            if not reports:
                raise LoadError(
                    f"{name} has no process that is up, or lost it while loading, as happens when memory "
                    "runs out; reload again once it has been replaced"
                )
        return asked[0][0] if asked else Report()

    async def _offload(self, refusal: Literal["asleep", "reloading"]) -> list[Report]:
        if not self._plan.offloaded:
            await self._publish(refusal=refusal)  # Front ends need their engines to finish their calls.
        return await self._publish(refusal=refusal, offloaded=True)

    async def _restore(self) -> list[Report]:
        """Brings the weights back while calls are still refused. A new front end needs its engines first."""
        await self._store(offloaded=False)
        return [*await _follow(self._engines.values()), *await _follow(self._front_ends.values())]

    async def _settle(self, asleep: bool) -> list[Report]:
        """Discards any staged version, and leaves the server asleep or serving."""
        if asleep:
            return await self._offload("asleep")
        if self._plan.offloaded:
            await self._publish()
            await self._restore()
        return await self._publish(refusal=None)

    async def _publish(self, **changes: Any) -> list[Report]:
        """Has all processes follow at once, since an engine frees a version only when front ends leave it."""
        await self._store(**changes)
        return await _follow([*self._engines.values(), *self._front_ends.values()])

    async def _store(self, **changes: Any) -> None:
        plan = replace(self._plan, number=self._plan.number + 1, **changes)
        await asyncio.to_thread(self._plans.write, plan)
        self._plan = plan

    def _state(self, reports: list[Report]) -> SleepReply:
        return SleepReply(asleep=self._plan.offloaded, gpu_bytes=sum(each.gpu_bytes for each in reports))


def _errors(reports: list[Report]) -> list[str]:
    return list(dict.fromkeys(each.error for each in reports if each.error))


def _reload_error(cause: str, *, may_pause: bool) -> ServiceError:
    message = f"nothing has changed: {cause}"
    if not any(phrase in cause for phrase in _NO_ROOM):
        return ServiceError("reload_failed", message)
    return ServiceError("does_not_fit", f"{message}. {_WITH_A_PAUSE}" if may_pause else message)


async def _follow(deployments: Iterable[Members]) -> list[Report]:
    asked = await asyncio.gather(*(_ask(members, Follow()) for members in deployments))
    return [report for reports in asked for report in reports]


async def _ask(members: Members, request: Follow | Stage) -> list[Report]:
    """Gives the reports of a deployment's processes, and strikes off those that are lost."""

    async def report_of(address: RpcAddress) -> Report | None:
        try:
            return await _call(address, request)
        except (Unreachable, asyncio.TimeoutError):
            await asyncio.to_thread(members.remove, address)
            return None

    addresses = await asyncio.to_thread(members.addresses)
    return [report for report in await asyncio.gather(*map(report_of, addresses.values())) if report]


async def _call(address: RpcAddress, request: Follow | Stage) -> Report:
    """Waits for as long as the process answers pings, since a large model takes minutes to load."""
    client = await RpcClient.connect(address)
    answer: asyncio.Task[Report] = asyncio.create_task(client.call(request))
    try:
        while not (await asyncio.wait([answer], timeout=PING_SECONDS))[0]:
            await asyncio.wait_for(client.call(PING), SILENT_SECONDS)
        return answer.result()
    finally:
        answer.cancel()
        client.close()
