"""Exported names, and how each is called."""

import ast
import dataclasses
import dis
import inspect
from importlib import import_module
from typing import Literal, get_args, get_origin

from pydantic import BaseModel
from typing_extensions import is_typeddict

from tests.support.surface.defaults import written

WITH_ALL = (
    "models",
    "clients",
    "clients.search",
    "clients.trl",
    "clients.verl",
    "clients.openrlhf",
    "clients.slime",
)
ENTRY_POINTS = {"serve.builder": "build", "serve.proxy": "middleware", "serve.cli": "main"}
PROTOCOLS = ("__init__", "__call__", "__enter__", "__exit__", "__aenter__", "__aexit__")
SET_BY_PYDANTIC = ("model_config", "model_fields", "model_computed_fields", "model_post_init")


def python_facts():
    for path, names in _exported().items():
        for name in names:
            yield from facts_of(f"{path}.{name}", getattr(_module(path), name))
    # The class itself is made on demand, from this one and a base class of verl's.
    yield from facts_of("clients.verl.RewardManager", _module("clients.verl")._Manager)


def facts_of(place, value):
    yield place
    if get_origin(value) is Literal:
        yield from (f"{place} may be {written(choice)}" for choice in get_args(value))
    elif inspect.isclass(value) and _is_ours(value):
        yield from _class_facts(place, value)
    elif inspect.isfunction(value):
        yield from _function_facts(place, value)


def _module(path):
    return import_module(f"rewardserve.{path}")


def _exported():
    return {
        **{path: _module(path).__all__ for path in WITH_ALL},
        **{path: [name] for path, name in ENTRY_POINTS.items()},
        "clients.schemas": _own_names(_module("clients.schemas")),
    }


def _own_names(module):
    """The public ones, less those that it imports from other packages."""
    foreign = {
        alias.asname or alias.name
        for node in ast.parse(inspect.getsource(module)).body
        if isinstance(node, ast.Import | ast.ImportFrom) and "rewardserve" not in ast.unparse(node)
        for alias in node.names
    }
    return [name for name in vars(module) if not name.startswith("_") and name not in foreign]


def _is_ours(cls):
    return cls.__module__.startswith(("rewardserve.", "tests."))


def _class_facts(place, cls):
    if issubclass(cls, BaseException):
        yield from (f"{place} is caught as {base.__name__}" for base in cls.__mro__[1:-2])
    if issubclass(cls, BaseModel):
        yield from _model_facts(place, cls)
    for owner in filter(_is_ours, cls.__mro__):
        for name in filter(_is_public, [*vars(owner), *_set_by_init(owner)]):
            yield from facts_of(f"{place}.{name}", getattr(cls, name, None))


def _is_public(name):
    return name in PROTOCOLS or not name.startswith(("_", *SET_BY_PYDANTIC))


def _set_by_init(cls):
    init = vars(cls).get("__init__")
    steps = dis.get_instructions(init) if inspect.isfunction(init) else ()
    return [step.argval for step in steps if step.opname == "STORE_ATTR"]


def _model_facts(place, model):
    """The fields' types are in the OpenAPI description."""
    for name, field in model.model_fields.items():
        yield f"{place}.{name}"
        if field.is_required():
            yield f"{place}.{name} is required"
        else:
            yield f"{place}.{name} defaults to {written(field.get_default(call_default_factory=True))}"


def _function_facts(place, function):
    signature = inspect.signature(function)
    parameters = [each for each in signature.parameters.values() if each.name != "self"]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    yield f"{place} is {'async' if inspect.iscoroutinefunction(function) else 'sync'}"
    yield f"{place} requires {[each.name for each in named if each.default is each.empty]}"
    for position, parameter in enumerate(parameters):
        yield from (f"{place} takes {way}" for way in _ways_to_give(parameter, position))
    for each in named:
        if each.default is not each.empty:
            yield f"{place}({each.name}) defaults to {written(each.default)}"
    if dataclasses.is_dataclass(result := signature.return_annotation):
        yield from (f"{place} returns .{field.name}" for field in dataclasses.fields(result))


def _ways_to_give(parameter, position):
    if parameter.kind is parameter.VAR_POSITIONAL:
        yield "any further arguments"
    elif parameter.kind is parameter.VAR_KEYWORD:
        yield "any further keywords"
        for keywords in filter(is_typeddict, get_args(parameter.annotation)):
            yield from (f"{name}=" for name in keywords.__annotations__)
    if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
        yield f"{parameter.name} as argument {position + 1}"
    if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD):
        yield f"{parameter.name}="
