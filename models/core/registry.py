"""Finds the variants in a folder, so that adding one takes a file and nothing else."""

import pkgutil
from importlib import import_module
from typing import Any


def named_subclasses(package: str, base: type) -> dict[str, Any]:
    """Finds the subclasses of `base` in the package's modules that declare their own `name`, by that name."""
    found: dict[str, type] = {}
    for entry in pkgutil.iter_modules(import_module(package).__path__, f"{package}."):
        for value in vars(import_module(entry.name)).values():
            is_class = issubclass(type(value), type)  # On Python 3.10, `isinstance` says so of `list[int]`.
            if is_class and issubclass(value, base) and "name" in vars(value):
                name = vars(value)["name"]
                if found.setdefault(name, value) is not value:
                    raise TypeError(f"{value} and {found[name]} are both named {name!r}")
    return dict(sorted(found.items()))
