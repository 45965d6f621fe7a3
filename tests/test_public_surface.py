"""All that a release made public still holds. The snapshots are in tests/released."""

import ast
from argparse import ArgumentParser

import pytest

from rewardserve.models import LoadError
from rewardserve.models.rules.base import all_rules
from tests.support.models.every_kind import kinds_to_cover
from tests.support.releases import RELEASES, corrected_since, fingerprints_of, read_json, unpacked
from tests.support.snapshot import RULES, fingerprinted_kinds
from tests.support.surface import PARTS, broken
from tests.support.surface.commands import parser_facts
from tests.support.surface.errors import facts_in
from tests.support.surface.http import description_facts, exposition_facts
from tests.support.surface.python import facts_of

FINGERPRINTED = [
    pytest.param(release, pinned, id=f"{release.name}-{group}")
    for release in RELEASES
    for group, pinned in read_json(release / "fingerprints.json").items()
]


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_nothing_released_is_removed_or_changed(release, part):
    released = (release / "surface" / f"{part}.txt").read_text().splitlines()
    lost = broken(released, set(PARTS[part]()))
    assert released
    assert not lost, "\n".join(f"was: {was}\nnow: {now or 'gone'}" for was, now in lost.items())


@pytest.mark.parametrize(("release", "pinned"), FINGERPRINTED)
def test_released_fingerprints_stay_unless_scores_were_corrected(release, pinned, tmp_path):
    with unpacked(release, tmp_path):
        try:
            now = fingerprints_of(*pinned["models"])
        except LoadError as error:
            if "bubblewrap" not in str(error):
                raise
            pytest.skip(str(error))
    changed = {name for name, released in pinned["fingerprints"].items() if now[name] != released}
    assert changed == corrected_since(release) & now.keys()


def test_a_snapshot_has_the_admin_and_drop_in_routes():
    assert set(PARTS["openapi"]()) >= {
        "POST /admin/reload application/json body.pause may be boolean",
        "POST /admin/wake answers 409",
        "GET /v1/models is a drop-in route",
        "/rerank takes tei's body by its key texts",
        "/classify sglang's body.text may be string",
    }


def test_a_snapshot_has_a_fingerprint_for_every_kind_and_rule():
    assert {entry["kind"] for entry in fingerprinted_kinds()} == kinds_to_cover()
    assert set(RULES) == set(all_rules())


def function(signature):
    return facts_of("f", eval(f"lambda {signature}: None"))


def flags(*declared):
    def parser_under(variables):
        parser = ArgumentParser()
        for flag, details in declared:
            default = variables.get(details.get("help"), details.get("default"))
            parser.add_argument(flag, **{**details, "default": default})
        return parser

    return parser_facts("command", parser_under)


def api(request=(), reply=()):
    """One route, with these keywords put over the schemas of its request and its reply."""
    plain = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
    bodies = {
        name: {"content": {"application/json": {"schema": {"$ref": f"#/components/schemas/{name}"}}}}
        for name in ("In", "Out")
    }
    paths = {"/score": {"post": {"requestBody": bodies["In"], "responses": {"200": bodies["Out"]}}}}
    schemas = {"In": {**plain, **dict(request)}, "Out": {**plain, **dict(reply)}}
    return description_facts({"paths": paths, "components": {"schemas": schemas}})


def properties(**schemas):
    return {"properties": {"a": {"type": "string"}, **schemas}}


def metric(kind, labels):
    return exposition_facts(f"# TYPE waiting {kind}\nwaiting{{{labels}}} 1\n")


def errors(source):
    return facts_in(ast.parse(source))


PORT = {"type": int, "default": 80, "help": "REWARDSERVE_PORT"}
ADDITIONS = {
    "optional parameter": (function("a, b=1"), function("a, b=1, c=2, *, d=3")),
    "flag": (flags(("--port", PORT)), flags(("--host", {}), ("--port", PORT))),
    "choice": (flags(("--to", {"choices": ["a"]})), flags(("--to", {"choices": ["b", "a"]}))),
    "help": (flags(("--to", {"help": "where"})), flags(("--to", {"help": "whither"}))),
    "automatic default": (
        flags(("--max-queued-tokens", {"default": 1})),
        flags(("--max-queued-tokens", {})),
    ),
    "optional field": (api(), api(properties(b={"type": "integer"}))),
    "accepted type": (api(), api(properties(a={"anyOf": [{"type": "null"}, {"type": "string"}]}))),
    "description": (api({"description": "old"}), api({"description": "new"})),
    "field in every reply": (api(), api(reply={**properties(b={}), "required": ["a", "b"]})),
    "label": (metric("gauge", 'model="m"'), metric("gauge", 'model="m",engine="e"')),
    "error": (errors("ItemError('a', '')"), errors("A = 'a'; ItemError(A, ''); ItemError('b', '')")),
}
BREAKS = {
    "removed parameter": (function("a, b=1"), function("a")),
    "renamed parameter": (function("a, b=1"), function("a, c=1")),
    "reordered parameters": (function("a=1, b=1"), function("b=1, a=1")),
    "parameter made keyword-only": (function("a, b=1"), function("a, *, b=1")),
    "required parameter": (function("a"), function("a, *, b")),
    "parameter's default": (function("a=1"), function("a=2")),
    "removed flag": (flags(("--port", PORT)), flags()),
    "required flag": (flags(), flags(("--port", {"required": True}))),
    "flag's default": (flags(("--port", PORT)), flags(("--port", {**PORT, "default": 81}))),
    "flag's type": (flags(("--wait", {"type": float})), flags(("--wait", {"type": int}))),
    "flag's variable": (flags(("--port", PORT)), flags(("--port", {**PORT, "help": "REWARDSERVE_AT"}))),
    "removed choice": (flags(("--to", {"choices": ["a", "b"]})), flags(("--to", {"choices": ["a"]}))),
    "removed field": (api(properties(b={})), api()),
    "required field": (api(), api({**properties(b={}), "required": ["a", "b"]})),
    "field's type": (api(), api(properties(a={"type": "integer"}))),
    "new bound": (api(), api(properties(a={"type": "string", "maxLength": 9}))),
    "field missing from some replies": (api(), api(reply={"required": []})),
    "removed label": (metric("gauge", 'model="m"'), metric("gauge", "")),
    "metric's type": (metric("gauge", ""), metric("untyped", "")),
    "renamed error": (errors("ItemError('a', '')"), errors("ItemError('b', '')")),
    "error's status": (errors("HTTPError(503, 'a', '')"), errors("HTTPError(500, 'a', '')")),
}


@pytest.mark.parametrize("addition", ADDITIONS)
def test_an_addition_passes(addition):
    released, today = map(set, ADDITIONS[addition])
    assert released
    assert broken(released, today) == {}


@pytest.mark.parametrize("change", BREAKS)
def test_a_removal_or_change_fails(change):
    released, today = map(set, BREAKS[change])
    assert broken(released, today)


def test_a_changed_fact_is_shown_with_what_it_became():
    assert broken(set(function("a=1")), set(function("a=2"))) == {"f(a) defaults to 1": "f(a) defaults to 2"}
