"""Keeps one engine or front end in line with the plan."""

import asyncio
import logging
import time
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from rewardserve.models.core.errors import RewardError
from rewardserve.serve.admin.plan import PING, Members, Plan, PlanStore, Report, Stage, Version
from rewardserve.serve.errors import ServiceError, StartError
from rewardserve.serve.rpc import Channel, RpcServer

if TYPE_CHECKING:
    from rewardserve.models.runtime.resources import Resources

logger = logging.getLogger(__name__)

CHECK_SECONDS = 1.0
"""A process that the coordinator could not reach finds a new plan within this time."""
RETRY_SECONDS = 10.0
_REFUSALS = {
    "asleep": "the server is asleep until POST /admin/wake; try again",
    "reloading": "the server has paused to reload its models; try again",
}


class VersionUnavailable(StartError):
    """A version's files have changed, or its engines are not up. Another process would fare no better."""


class Loaded(Protocol):
    """One version's models in one process."""

    @property
    def resources(self) -> "Resources": ...

    async def close(self) -> None:
        """Waits for the calls that use it, and frees it."""


L = TypeVar("L", bound=Loaded)
T = TypeVar("T")


class Role(Protocol[L]):
    """What an engine and a front end do differently."""

    async def load(self, version: Version, replacing: "Resources | None") -> L:
        """Loads and checks a version, without serving it."""

    def serve(self, loaded: L | None) -> None:
        """Gives all new calls to this version."""

    async def refuse(self, error: ServiceError | None) -> None:
        """Refuses new calls with the error, and waits for the others. None lets calls in again."""

    def fingerprints(self, version: Version) -> Mapping[str, str] | None:
        """Returns those that the deployment has pinned for the version, if it has. It may block."""


@dataclass(frozen=True)
class _Held(Generic[L]):
    version: Version
    loaded: L


class Follower(Generic[L]):
    """Follows the stored plan, whatever state the process is in, and stages a version on request.

    It lists itself before it reads the plan, and the coordinator stores a plan before it reads the list.
    So a process that starts in the middle of a change is either asked to follow, or reads the new plan.
    """

    def __init__(self, role: Role[L], plans: PlanStore, members: Members) -> None:
        self._role, self._plans, self._members = role, plans, members
        self._serving: _Held[L] | None = None
        self._staged: _Held[L] | None = None
        self._plan: Plan | None = None
        """The plan that was last followed, or tried."""
        self._failed_at: float | None = None
        self._turn = asyncio.Lock()
        self._server = RpcServer(self._dispatch)
        self._tasks: set[asyncio.Task[Any]] = set()

    async def start(self, ip: str) -> None:
        """Follows the plan for the first time.

        If a version that has been served can no longer be loaded, the process starts with no models. It
        then stays within reach of the reload that mends that.
        """
        self._address = await self._server.start(ip)
        async with self._turn:
            await asyncio.to_thread(self._members.add, self._address)
            while (plan := await asyncio.to_thread(self._plans.read)) != self._plan:
                try:
                    await self._follow(plan)
                except VersionUnavailable as error:
                    if await asyncio.to_thread(self._role.fingerprints, plan.version) is None:
                        raise
                    logger.error("this process has no models: %s", error)
        self._spawn(self._keep_checking())

    async def leave(self) -> None:
        """Stops following. The version that is being served stays open."""
        for task in self._tasks:
            task.cancel()
        self._server.close()
        await asyncio.to_thread(self._members.remove, self._address)

    async def _dispatch(self, coordinator: Channel, request: Any) -> Report | None:
        if request == PING:
            return None
        # A thread that loads cannot be stopped, so the work goes on if the coordinator is lost.
        return await asyncio.shield(self._spawn(self._obey(request if isinstance(request, Stage) else None)))

    async def _obey(self, stage: Stage | None) -> Report:
        from rewardserve.models.engine.offload import release_unused_memory, reserved_gpu_bytes

        async with self._turn:
            plan, message = await asyncio.to_thread(self._plans.read), None
            try:
                await (self._stage(stage.version, plan) if stage else self._follow(plan))
            except Exception as error:
                message = str(error) if isinstance(error, RewardError) else f"{type(error).__name__}: {error}"
                logger.error(
                    "the models cannot be used: %s", message, exc_info=not isinstance(error, RewardError)
                )
            if message:
                await asyncio.to_thread(release_unused_memory)
            serving, staged = [
                each and await asyncio.to_thread(self._role.fingerprints, each)
                for each in (plan.version, stage and stage.version)
            ]
            return Report(message, serving or {}, staged or {}, reserved_gpu_bytes())

    async def _stage(self, version: Version, plan: Plan) -> None:
        if plan != self._plan:
            with suppress(VersionUnavailable):  # The staged version is to mend that.
                await self._follow(plan)
        await self._settle_version(plan.version)
        replacing = self._serving.loaded.resources if self._serving else None
        self._staged = _Held(version, await self._role.load(version, replacing))

    async def _follow(self, plan: Plan) -> None:
        if self._staged and plan == self._plan:
            return  # Offloading now would take the weights that the staged version shares.
        self._plan, self._failed_at = plan, None
        try:
            await self._settle_version(plan.version)
            if plan.refusal:
                await self._role.refuse(ServiceError(plan.refusal, _REFUSALS[plan.refusal]))
            await self._place_weights(plan)
        except Exception as error:
            self._failed_at = time.monotonic()
            if not (plan.refusal or self._serving):
                await self._role.refuse(_without_models(error))
            raise
        finally:
            if self._serving and not plan.refusal:
                await self._role.refuse(None)

    async def _settle_version(self, version: Version) -> None:
        """Serves the version if it is at hand, and frees any other."""
        from rewardserve.models.engine.offload import release_unused_memory

        held = [each for each in (self._serving, self._staged) if each]
        wanted = next((each for each in held if each.version.id == version.id), None)
        if wanted is not self._serving:
            self._role.serve(wanted.loaded if wanted else None)
        self._serving, self._staged = wanted, None
        held = [each for each in held if each is not wanted]
        while held:  # A version's heads and adapters are freed only once nothing refers to it.
            await held.pop().loaded.close()
            await asyncio.to_thread(release_unused_memory)

    async def _place_weights(self, plan: Plan) -> None:
        """Moves the weights to or from the device. While they are to stay off it, none are loaded."""
        from rewardserve.models.engine.offload import release_unused_memory

        if self._serving and plan.offloaded:
            await asyncio.to_thread(self._serving.loaded.resources.sleep)
            await asyncio.to_thread(release_unused_memory, with_workspaces=True)
        elif self._serving:
            await asyncio.to_thread(self._serving.loaded.resources.wake)
        elif not plan.offloaded:
            self._serving = _Held(plan.version, await self._role.load(plan.version, None))
            self._role.serve(self._serving.loaded)

    async def _keep_checking(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            try:
                # The coordinator strikes off a process that it could not reach for a moment.
                await asyncio.to_thread(self._members.add, self._address)
                is_due = self._failed_at is not None and time.monotonic() - self._failed_at > RETRY_SECONDS
                if not self._turn.locked() and (
                    is_due or await asyncio.to_thread(self._plans.read) != self._plan
                ):
                    await self._obey(None)
            except Exception:
                logger.exception("the plan could not be read")

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task


def _without_models(cause: Exception) -> ServiceError:
    """Makes the error for ordinary callers, to whom other causes could reveal paths."""
    why = cause if isinstance(cause, VersionUnavailable) else "its log has the cause"
    # A new connection may reach a replica that does have them.
    return ServiceError("model_unavailable", f"this replica has no models: {why}", {"connection": "close"})
