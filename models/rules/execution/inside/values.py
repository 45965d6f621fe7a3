"""The plain types, whose values are copied between the tests' process and the solution's."""

import sys
from collections.abc import Callable
from importlib import import_module
from itertools import chain
from types import SimpleNamespace
from typing import Any

Origin = tuple[str, str]
"""The package and the name of something in the standard library."""

SCALARS = frozenset({type(None), bool, int, float, str})

_DATE, _TIME = ("year", "month", "day"), ("hour", "minute", "second", "microsecond", "tzinfo")


def _fields(*names: str) -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple(getattr(value, name) for name in names)


def _text(value: Any) -> tuple[str]:
    return (str(value),)


IMMUTABLE: dict[Origin, Callable[[Any], tuple[Any, ...]]] = {
    ("builtins", "int"): lambda value: (int.__int__(value),),
    ("builtins", "float"): lambda value: (float.__float__(value),),
    ("builtins", "str"): lambda value: (str.__str__(value),),
    ("builtins", "bytes"): lambda value: (bytes.decode(value, "latin-1"), "latin-1"),
    ("builtins", "tuple"): lambda value: (tuple(tuple.__iter__(value)),),
    ("builtins", "frozenset"): lambda value: (tuple(frozenset.__iter__(value)),),
    ("builtins", "complex"): _fields("real", "imag"),
    ("builtins", "range"): _fields("start", "stop", "step"),
    ("builtins", "slice"): _fields("start", "stop", "step"),
    ("array", "array"): lambda value: (value.typecode, tuple(value)),
    ("datetime", "date"): _fields(*_DATE),
    ("datetime", "time"): _fields(*_TIME),
    ("datetime", "datetime"): _fields(*_DATE, *_TIME),
    ("datetime", "timedelta"): _fields("days", "seconds", "microseconds"),
    ("datetime", "timezone"): lambda value: value.__getinitargs__(),
    ("decimal", "Decimal"): lambda value: (tuple(value.as_tuple()),),
    ("fractions", "Fraction"): _fields("numerator", "denominator"),
    ("ipaddress", "IPv4Address"): _text,
    ("ipaddress", "IPv6Address"): _text,
    ("pathlib", "PosixPath"): _text,
    ("pathlib", "PurePosixPath"): _text,
    ("uuid", "UUID"): _text,
}
"""For each type that is copied once, the arguments that make an equal value."""

MUTABLE: dict[Origin, Callable[[Any], tuple[Any, ...]]] = {
    ("builtins", "list"): _fields(),
    ("builtins", "dict"): _fields(),
    ("builtins", "set"): _fields(),
    ("builtins", "bytearray"): _fields(),
    ("types", "SimpleNamespace"): _fields(),
    ("collections", "Counter"): _fields(),
    ("collections", "OrderedDict"): _fields(),
    ("collections", "defaultdict"): _fields("default_factory"),
    ("collections", "deque"): lambda value: ((), value.maxlen),
}
"""For each container whose copy follows its changes, the arguments that make an empty one."""

PLAIN = IMMUTABLE.keys() | MUTABLE.keys() | {("builtins", "bool")}

CONSTANTS = {
    ("builtins", "Ellipsis"),
    ("builtins", "NotImplemented"),
    ("dataclasses", "MISSING"),
    ("dataclasses", "_FIELD"),
}
"""Objects that mean something only by their identity."""


def origin_of(named: Any) -> Origin | None:
    """Says where the standard library defines a class or function, if it does."""
    package = str(getattr(named, "__module__", None)).partition(".")[0]
    return (package, named.__qualname__) if package in sys.stdlib_module_names else None


def load(origin: Origin) -> Any:
    return getattr(import_module(origin[0]), origin[1])


def already_loaded(origin: Origin) -> Any:
    """Finds a name of the standard library without importing anything. Returns None if it is not there."""
    return getattr(sys.modules.get(origin[0]), origin[1], None)


def plain_base(cls: type) -> Any:
    """Finds the plain type that a class is or extends, or None."""
    return next(
        (base for base in cls.__mro__ if (origin := origin_of(base)) in PLAIN and base is load(origin)), None
    )


def contents(container: Any, base: Any) -> list[Any]:
    """Lists a container's items, or its keys and values in turn, whatever a subclass overrides."""
    if base is SimpleNamespace:
        return contents(object.__getattribute__(container, "__dict__"), dict)
    if issubclass(base, dict):
        return list(chain.from_iterable(base.items(container)))
    return list(base.__iter__(container))


def refill(container: Any, base: Any, items: list[Any]) -> None:
    if base is SimpleNamespace:
        container, base = object.__getattribute__(container, "__dict__"), dict
    base.clear(container)
    if issubclass(base, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(container, key, value)
    elif base is set:
        set.update(container, items)
    else:
        base.extend(container, items)


def plain_copy(value: Any, base: Any) -> Any:
    """Copies an instance of a subclass into the plain type that it extends."""
    if arguments := IMMUTABLE.get(origin_of(base) or ("", "")):
        return base(*arguments(value))
    refill(copy := base(), base, contents(value, base))
    return copy


def is_array(value: Any) -> bool:
    """Tells whether a value is one of NumPy's own arrays or scalars, with only numbers or text in it."""
    if type(value).__module__ != "numpy" or not (numpy := sys.modules.get("numpy")):
        return False
    return (
        type(value) is numpy.ndarray or isinstance(value, numpy.generic)
    ) and value.dtype.kind in "biufcmMSU"


def array_state(array: Any) -> tuple[str, list[int], str, bool]:
    is_scalar, array = type(array).__name__ != "ndarray", sys.modules["numpy"].asarray(array)
    return array.dtype.str, list(array.shape), array.tobytes().hex(), is_scalar


def array_from(dtype: str, shape: list[int], data: str, is_scalar: bool) -> Any:
    array = import_module("numpy").frombuffer(bytearray.fromhex(data), dtype).reshape(shape)
    return array[()] if is_scalar else array
