"""A rule that calls the operator's own Python function, which is trusted and runs in no sandbox."""

import asyncio
import hashlib
import inspect
import json
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, cast

from rewardserve.models.core.errors import LoadError
from rewardserve.models.core.pairs import Pair
from rewardserve.models.core.records import Must, is_finite_number
from rewardserve.models.rules.base import Case, Rule, Verdict, decided, described
from rewardserve.models.rules.execution.conventions import PAIR_FIELDS, Convention, convention_of

ImportPath = Annotated[
    str, Must("an import path such as my_package.rewards:score", re.compile(r"\w[\w.]*:[\w.]+").fullmatch)
]
_OWN_DETAILS = {
    *("tokens", "truncated_tokens", "warnings", "error", "outcome", "credit", "index", "score", "raw"),
    *("gate", "components", "members", "member_details", "objectives", "criteria", "kl", "reward"),
}
"""These keys have a meaning in every model's details, so a function's are renamed."""
_MAX_DETAILS = 1 << 16


@dataclass(frozen=True, kw_only=True)
class FunctionRule(Rule):
    name = "python"
    version = 2
    reads_whole_response = True
    reads_fields = ("reference", *PAIR_FIELDS)

    function: ImportPath = ""
    """The function's import path, such as `my_package.rewards:score`. It is required."""
    fail_reward: float | None = None
    """The score of a timeout, or of `False`. By default a timeout is an error, and `False` scores 0."""
    arguments: dict[str, Any] | None = None
    """Further keyword arguments for every call, like verl's `reward_kwargs`."""
    batches: bool = True
    """Gives a function that takes lists each group's pairs together. Otherwise each list has one item."""
    conversational: bool | None = None
    """Whether a TRL function takes lists of messages, or else texts. It is required for such a function."""
    none_reward: float | None = None
    """The score where a TRL function returns `None`. By default that is an error for the item."""

    def extras(self, pair: Pair) -> dict[str, Any]:
        asked = [message["content"] for message in pair.prompt if message["role"] == "user"]
        fields = {name: getattr(pair, name) for name in PAIR_FIELDS}
        conversation = {"messages": pair.prompt + pair.response, "response_start": len(pair.prompt)}
        return {"prompt": asked[-1] if asked else "", **conversation, **fields}

    def start(self) -> dict[str, Any]:
        # Python trusts cached bytecode after an edit in the same second, which the digest would belie.
        sys.dont_write_bytecode = True
        self._convention.check_parameters(self.function)
        named = import_module(self.function.partition(":")[0])
        defining = inspect.getmodule(inspect.unwrap(self._function))
        has_file = defining is not None and getattr(defining, "__file__", None)
        return {
            "function": _source_digest(named, defining if defining and has_file else named),
            "batches": self.batches and self._convention.takes_lists,
        }

    def read_reference(self, reference: Any) -> Any:
        if reference is None and self._convention.needs_reference:
            raise self.bad_reference(reference, f"what {self.function} expects")
        return reference

    def expects_empty(self, reference: Any) -> bool:
        return bool(reference == "")

    def check(self, case: Case, expected: Any) -> Verdict:
        return self.check_batch([case], [expected])[0]

    def check_batch(self, cases: Sequence[Case], expected: Sequence[Any]) -> list[Verdict]:
        logged: dict[str, Sequence[Any]] = {}
        result = self._function(**self._convention.keywords(cases, logged))
        if inspect.isawaitable(result):
            result = self._loop.run_until_complete(result)
        results = _plain(result) if self._convention.takes_lists else [result]
        if not (isinstance(results, list | tuple) and len(results) == len(cases)):
            raise TypeError(f"{self.function} must return a list of {len(cases)}, not {result!r:.100}")
        columns = {name: values for name, values in logged.items() if len(values) == len(cases)}
        return [
            self._verdict(each, {name: values[index] for name, values in columns.items()})
            for index, each in enumerate(results)
        ]

    def _verdict(self, result: Any, details: dict[str, Any]) -> Verdict:
        if isinstance(result, Mapping) and "score" in result:
            details = {**details, **result}
            result = details.pop("score")
        result = _plain(result)
        if self._convention.may_decline and _as_json(result) is None and result not in (math.inf, -math.inf):
            if self.none_reward is None:
                return Verdict("declined", reason=f"{self.function} returned {result}")
            result = self.none_reward
        if not (isinstance(result, bool) or is_finite_number(result)):
            expected = "a bool, a finite number, or a dict with one as its score"
            raise TypeError(f"{self.function} must return {expected}, not {result!r:.100}")
        shown = {
            f"function_{key}" if key in _OWN_DETAILS else key: one for key, one in _as_json(details).items()
        }
        if len(json.dumps(shown)) > _MAX_DETAILS:
            raise ValueError(f"{self.function} returned more than {_MAX_DETAILS} characters of details")
        verdict = decided(result) if isinstance(result, bool) else Verdict("scored", score=float(result))
        return replace(verdict, details=shown)

    @cached_property
    def _function(self) -> Callable[..., Any]:
        module, _, name = self.function.partition(":")
        try:
            function = attrgetter(name)(import_module(module))
        except Exception as error:
            raise LoadError(f"function {self.function} cannot be imported: {described(error)}") from None
        if not callable(function):
            raise LoadError(
                f"{self.function} must be a plain function or an async one, not {function!r:.100}"
            )
        return cast(Callable[..., Any], function)

    @cached_property
    def _convention(self) -> Convention:
        return convention_of(self._function, self.arguments or {}, self.conversational)

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One loop serves every call, as a client that the function keeps is bound to its first."""
        return asyncio.new_event_loop()


def _plain(value: Any) -> Any:
    """Turns numpy's and torch's scalars and arrays into Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def _as_json(value: Any) -> Any:
    value = _plain(value)
    if isinstance(value, Mapping):
        return {_as_json(str(key)): _as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_as_json, value)]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | None) else str(value).encode(errors="replace").decode()


def _source_digest(*modules: ModuleType) -> str:
    sources = (Path(inspect.getfile(module)).read_bytes() for module in modules)
    return hashlib.sha256(b"\0".join(sources)).hexdigest()
