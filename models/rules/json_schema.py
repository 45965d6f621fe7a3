"""A rule that passes JSON which a schema accepts. No `$ref` is ever fetched."""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

from rewardserve.models.core.errors import LoadError
from rewardserve.models.core.pairs import Pair
from rewardserve.models.rules import fences
from rewardserve.models.rules.base import Case, Rule, Verdict, described


@dataclass(frozen=True, kw_only=True)
class JsonSchemaRule(Rule):
    name = "json_schema"
    version = 2

    schema: dict[str, Any] | None = None
    """The schema for every pair. By default each pair's reference is its schema."""
    allow_fence: bool = False
    """Reads the last fenced block, if the response has one."""

    def extras(self, pair: Pair) -> dict[str, Any]:
        return {"finished": pair.finished}

    def start(self) -> dict[str, Any]:
        version = self.installed_version("jsonschema", "schema")
        try:
            _validator(json.dumps(self.schema or {}))
        except ValueError as error:
            raise LoadError(f"schema cannot be used: {error}") from None
        return {"jsonschema": version, **({"fences": fences.VERSION} if self.allow_fence else {})}

    def read_reference(self, reference: Any) -> Any:
        schema = reference if self.schema is None else self.schema
        try:
            return _validator(schema if isinstance(schema, str) else json.dumps(schema))
        except (ValueError, RecursionError) as error:
            raise self.bad_reference(reference, "a JSON schema", error) from None

    def check(self, case: Case, expected: Any) -> Verdict:
        blocks = []
        if self.allow_fence and not _is_json(case.response):
            blocks = fences.fenced_blocks(case.response, ["json", "jsonc"], _is_json, case.extras["finished"])
        try:
            value = json.loads(blocks[-1] if blocks else case.response, parse_constant=_not_json)
        except (ValueError, RecursionError) as error:
            return Verdict("unreadable", reason=described(error))
        try:
            error_found = next(expected.iter_errors(value), None)
        except (RecursionError, OverflowError) as error:  # Nested too deep, or a number too large.
            return Verdict("unreadable", reason=described(error))
        if error_found is None:
            return Verdict("passed")
        return Verdict("wrong", reason=f"{error_found.json_path:.100}: {error_found.message:.200}")


@lru_cache(maxsize=64)
def _validator(written: str) -> Any:
    """Raises ValueError unless the schema can be used, whichever of its parts a response would reach."""
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for
    from jsonschema_specifications import REGISTRY  # The drafts themselves; it retrieves nothing else.
    from referencing.jsonschema import specification_with

    schema = json.loads(written)
    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        raise ValueError("it must be an object, whose $schema is an address")
    draft = validator_for(schema, default=Draft202012Validator)
    try:
        draft.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"{error.json_path}: {error.message}") from None
    root = specification_with(draft.META_SCHEMA["$schema"]).create_resource(schema)
    _check_references(root, REGISTRY.resolver_with_root(root))
    validator = draft(schema, registry=REGISTRY)
    try:
        validator.is_valid(None)
    except RecursionError:
        raise ValueError("its references go round in a circle") from None
    return validator


def _check_references(resource: Any, resolver: Any) -> None:
    from referencing.exceptions import Unresolvable

    for keyword in ("$ref", "$dynamicRef"):
        if isinstance(resource.contents, dict) and isinstance(target := resource.contents.get(keyword), str):
            try:
                resolver.lookup(target)
            except Unresolvable:
                raise ValueError(f"{keyword} {target!r} is not within it, and nothing is fetched") from None
    for part in resource.subresources():
        _check_references(part, resolver.in_subresource(part))


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
