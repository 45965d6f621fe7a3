"""Writes Python objects as JSON for the other process, and reads what it wrote.

Plain values are copied. Any other object stays where it is, and the other process gets a mirror of it.
Reading builds only plain values, mirrors and exceptions, so a message cannot name code to run.
"""

import sys
from contextlib import suppress
from importlib import import_module
from itertools import count
from operator import attrgetter, is_
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType, TracebackType
from typing import Any

from rewardserve.models.rules.execution.inside.mirrors import MirrorClass, mirror_class, own_members, wait_for
from rewardserve.models.rules.execution.inside.values import (
    CONSTANTS,
    IMMUTABLE,
    MUTABLE,
    PLAIN,
    SCALARS,
    Origin,
    already_loaded,
    array_from,
    array_state,
    contents,
    is_array,
    load,
    origin_of,
    plain_base,
    refill,
)


class Codec:
    """One process's record of the objects that both know, by number.

    Every message carries the contents of the containers that have changed since the last. So a list that
    the solution sorts in place, or keeps and adds to later, changes for the tests too.
    """

    def __init__(self, in_tests: bool) -> None:
        self._in_tests = in_tests
        self._fresh = count(int(in_tests), 2)
        self._objects: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}
        self._containers: dict[int, tuple[Any, list[Any]]] = {}
        """Each container's plain type, and its contents as the other process has them."""
        self._unsent: list[int] = []
        self._released: list[int] = []
        self._bases: dict[type, tuple[Any, Any]] = {}
        self.reading = 0
        """How many messages are being read. Filling a set can ask for a hash, which nests another."""

    def write(self, value: Any, may_release: bool) -> list[Any]:
        self._unsent = [] if self.reading else list(filter(self._has_changed, self._containers))
        written, changes = self._write(value), []
        for number in self._unsent:  # Writing a container's items adds those that are new containers.
            base, _ = self._containers[number]
            self._containers[number] = base, contents(self._objects[number], base)
            changes.append([number, self._write_all(self._containers[number][1])])
        return [written, changes, self._release() if may_release and not self.reading else []]

    def read(self, written: Any, changes: list[Any], released: list[int]) -> Any:
        self.reading += 1
        value = self._read(written)
        for number, items in [(number, self._read_all(items)) for number, items in changes]:
            base, _ = self._containers[number]
            refill(self._objects[number], base, items)
            self._containers[number] = base, contents(self._objects[number], base)
        self.reading -= 1
        self._released += released
        while self._released and not self.reading:
            self._forget(self._released.pop())
        return value

    def _has_changed(self, number: int) -> bool:
        base, before = self._containers[number]
        now = contents(self._objects[number], base)
        return len(now) != len(before) or not all(map(is_, now, before))

    def _release(self) -> list[int]:
        """Stops following the containers that nothing in this process refers to any more."""
        released = []
        for number in list(self._containers):
            is_plain = type(self._objects[number]) is self._containers[number][0]
            if is_plain and sys.getrefcount(self._objects[number]) == 2:  # The record, and the argument.
                released.append(number)
                self._forget(number)
        return released

    def _remember(self, number: int, value: Any) -> int:
        if number in self._objects:
            raise ValueError(f"object {number} was sent twice")
        self._objects[number], self._numbers[id(value)] = value, number
        return number

    def _forget(self, number: int) -> None:
        del self._containers[number], self._numbers[id(self._objects.pop(number))]

    def _base(self, cls: type) -> tuple[Any, Any]:
        """Returns the plain type that a class extends, and that type's origin."""
        if cls not in self._bases:
            base = plain_base(cls)
            self._bases[cls] = base, base and origin_of(base)
        return self._bases[cls]

    def _write_all(self, values: Any) -> list[Any]:
        return list(values if SCALARS.issuperset(map(type, values)) else map(self._write, values))

    def _write(self, value: Any) -> Any:
        cls = type(value)
        if cls in SCALARS:
            return value
        if cls is list and id(value) not in self._numbers:  # The commonest container has a short form.
            number = self._remember(next(self._fresh), value)
            self._containers[number] = list, []
            self._unsent.append(number)
            return ["list", number]
        if cls in (FrameType, TracebackType):  # Either would open all of a process's variables to the other.
            return None
        if cls is tuple:
            return ["tuple", self._write_all(value)]
        if is_array(value):
            return ["array", *array_state(value)]
        base, origin = self._base(cls)
        if cls is base and origin in IMMUTABLE:
            return ["value", origin, self._write_all(IMMUTABLE[origin](value))]
        if base is None and (name := self._name(value)):
            return name
        if issubclass(cls, type):
            return self._write_class(value)
        if id(value) in self._numbers:
            return ["known", self._numbers[id(value)]]
        written_class, number = self._write_class(cls), self._remember(next(self._fresh), value)
        if origin in MUTABLE:
            self._containers[number] = base, []
            self._unsent.append(number)
        if base:
            arguments = (MUTABLE.get(origin) or IMMUTABLE[origin])(value)
        else:
            arguments = _exception_state(value) if issubclass(cls, BaseException) else ()
        return ["object", number, written_class, self._write_all(arguments)]

    def _name(self, value: Any) -> list[Any] | None:
        """Names a constant, or for the solution any module, class or function of the standard library."""
        for constant in CONSTANTS:
            if value is already_loaded(constant):
                return ["constant", constant]
        if self._in_tests and type(value) is ModuleType and value.__name__ != "__main__":
            return ["import", value.__name__, None]
        is_named = issubclass(type(value), type | FunctionType | BuiltinFunctionType)
        if self._in_tests and is_named and origin_of(value):
            with suppress(AttributeError, KeyError):
                if attrgetter(value.__qualname__)(sys.modules[value.__module__]) is value:
                    return ["import", value.__module__, value.__qualname__]
        return None

    def _write_class(self, cls: type) -> list[Any]:
        if id(cls) in self._numbers:
            return ["known", self._numbers[id(cls)]]
        origin, bases, members = origin_of(cls), [], {}
        if cls is not object and cls is not self._base(cls)[0]:
            bases = [self._write_class(base) for base in cls.__bases__ if base is not object]
            members = {name: member is not None for name, member in vars(cls).items()}
        doc = cls.__doc__ if type(cls.__doc__) is str else None
        number = self._remember(next(self._fresh), cls)
        return ["class", number, cls.__name__, doc, origin, cls.__module__, bases, members]

    def _read_all(self, written: list[Any]) -> list[Any]:
        return written if SCALARS.issuperset(map(type, written)) else [self._read(each) for each in written]

    def _read(self, written: Any) -> Any:
        if type(written) in SCALARS:
            return written
        match written:
            case ["known", number]:
                return self._objects[number]
            case ["list", number]:
                self._containers[self._remember(number, [])] = list, []
                return self._objects[number]
            case ["tuple", items]:
                return tuple(self._read_all(items))
            case ["array", str(dtype), list(shape), str(data), bool(is_scalar)]:
                return array_from(dtype, shape, data, is_scalar)
            case ["object", number, cls, arguments]:
                return self._read_object(number, self._read(cls), self._read_all(arguments))
            case ["value", [package, name], arguments] if (package, name) in IMMUTABLE:
                return load((package, name))(*self._read_all(arguments))
            case ["constant", [package, name]] if (package, name) in CONSTANTS:
                return load((package, name))
            case ["import", module, name] if not self._in_tests:
                return attrgetter(name)(import_module(module)) if name else import_module(module)
            case ["class", number, name, doc, origin, module, bases, members]:
                origin, bases = origin and tuple(origin), tuple(self._read_all(bases))
                if not all(map(self._may_extend, bases)):
                    raise ValueError(f"{name} has a base that cannot be mirrored")
                cls = self._shared_class(origin, module) or mirror_class(name, doc, origin, bases, members)
                self._remember(number, cls)
                return cls
        raise ValueError("a message has something that is no value")

    def _may_extend(self, cls: type) -> bool:
        return isinstance(cls, MirrorClass) or cls is self._base(cls)[0] or issubclass(cls, BaseException)

    def _shared_class(self, origin: Origin | None, module: str) -> Any:
        """Finds this process's own class for a plain type or a public exception of the standard library."""
        if origin is None or origin in PLAIN:
            return origin and load(origin)
        if origin == ("builtins", "NoneType"):
            return type(None)
        found = already_loaded((module, origin[1])) or already_loaded((origin[0].lstrip("_"), origin[1]))
        is_exception = type(found) is type and issubclass(found, BaseException)
        return found if is_exception and origin_of(found) and not origin[1].startswith("_") else None

    def _read_object(self, number: int, cls: Any, arguments: list[Any]) -> Any:
        base, origin = self._base(cls)
        if origin in MUTABLE:
            value = base.__new__(cls)
            if arguments:
                base.__init__(value, *arguments)
        elif base:
            value = base.__new__(cls, *arguments)
        elif issubclass(cls, BaseException):
            value = _exception(cls, *arguments)
        elif issubclass(type(cls), MirrorClass):
            value = object.__new__(cls)
        else:
            raise ValueError(f"{cls.__name__} is not the other process's class")
        self._remember(number, value)
        if origin in MUTABLE:
            self._containers[number] = base, []
        return wait_for(value) if own_members(cls).get("__mirrors__") == ("builtins", "coroutine") else value


def _exception_state(error: BaseException) -> tuple[Any, ...]:
    arguments = error.__reduce__()[1] if origin_of(type(error)) else error.args
    return arguments, error.__cause__


def _exception(cls: Any, arguments: tuple[Any, ...], cause: BaseException | None) -> BaseException:
    builtin: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error: BaseException = builtin.__new__(cls, *arguments)
    with suppress(Exception):
        (builtin if isinstance(cls, MirrorClass) else cls).__init__(error, *arguments)
    if cause is not None:
        error.__cause__ = cause
    return error
