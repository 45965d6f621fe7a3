"""Reads each step of a search tree once, however many branches and calls it occurs in.

The engine keeps a prefix's keys and values but not its final states, so it recomputes a sequence from the
first position that is read. Asking only for the steps that have no value yet lets it skip all before them.
"""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence

from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.core.errors import ItemError
from rewardserve.models.engine.backbone import Backbone
from rewardserve.models.engine.inputs import EngineInput
from rewardserve.models.runtime.call import Call

_MOST_STEPS = 65_536


class Branch:
    """An input that is read at the end of each step."""

    def __init__(self, input: EngineInput) -> None:
        self.input = input
        self.step_keys: list[bytes] = []
        """A digest for each step of all the tokens up to its end, which decide its value."""
        digest, start = hashlib.blake2b(digest_size=16), 0
        for position in input.positions:
            digest.update(input.token_ids[start : position + 1].tobytes())
            self.step_keys.append(digest.digest())
            start = position + 1


class SharedSteps:
    """Remembers the values of recent steps, and asks the backbone only for new ones."""

    def __init__(self, backbone: Backbone, engine: EngineSettings, *, longrope: bool = False) -> None:
        self._backbone = backbone
        # Padded batches share no prefix, and with longrope a state depends on the length of the whole input.
        self._shares = backbone.info.path != "padded" and not (backbone.info.deterministic or longrope)
        self._capacity = _MOST_STEPS if engine.prefix_cache_mb != 0 else 0
        self._recent: OrderedDict[bytes, float] = OrderedDict()
        self._lock = threading.Lock()

    async def read(self, branches: Sequence[Branch], call: Call) -> list[list[float] | ItemError]:
        """Returns the value of each step of each branch."""
        if not self._shares:
            outputs = await call.run(self._backbone, [branch.input for branch in branches])
            return [each if isinstance(each, ItemError) else each[:, 0].tolist() for each in outputs]
        known = self._recall(key for branch in branches for key in branch.step_keys)
        faults: dict[Branch, ItemError] = {}
        waiting = sorted(branches, key=lambda branch: branch.input.key)  # The order in which they will run.
        while waiting:
            faults |= await self._learn(waiting, known, call)
            # A branch that failed leaves the steps that it was to read for the others.
            waiting = [one for one in waiting if one not in faults and not known.keys() >= {*one.step_keys}]
        self._remember(known)
        return [faults.get(branch) or [known[key] for key in branch.step_keys] for branch in branches]

    async def _learn(
        self, branches: Sequence[Branch], known: dict[bytes, float], call: Call
    ) -> dict[Branch, ItemError]:
        shares = _share_out(branches, known)
        inputs = [
            EngineInput(branch.input.token_ids, branch.input.positions[steps], branch.input.head)
            for branch, steps in zip(branches, shares, strict=True)
        ]
        faults: dict[Branch, ItemError] = {}
        for branch, steps, output in zip(
            branches, shares, await call.run(self._backbone, inputs), strict=True
        ):
            if isinstance(output, ItemError):
                faults[branch] = output
                continue
            for step, value in zip(steps, output[:, 0].tolist(), strict=True):
                known.setdefault(branch.step_keys[step], value)
        return faults

    def _recall(self, keys: Iterable[bytes]) -> dict[bytes, float]:
        with self._lock:
            return {key: self._recent[key] for key in keys if key in self._recent}

    def _remember(self, values: Mapping[bytes, float]) -> None:
        with self._lock:
            for key, value in values.items():
                self._recent[key] = value
                self._recent.move_to_end(key)
            while len(self._recent) > self._capacity:
                self._recent.popitem(last=False)


def _share_out(branches: Sequence[Branch], known: Iterable[bytes]) -> list[list[int]]:
    """Gives each new step to one branch. Every branch reads one, so an answer shows that the model runs."""
    taken, shares = set(known), []
    for branch in branches:
        unread = [step for step, key in enumerate(branch.step_keys) if key not in taken]
        shares.append(unread or [len(branch.step_keys) - 1])
        taken.update(branch.step_keys)
    return shares
