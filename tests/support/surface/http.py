"""What a running application says of itself at /openapi.json and /metrics."""

import json
import re
import tempfile
from functools import cache

from prometheus_client.parser import text_string_to_metric_families

from rewardserve.models import load
from rewardserve.serve.api import peers
from tests.support.models.checkpoints import save_classifier
from tests.support.serve.server import app_client
from tests.support.surface.schemas import schema_facts


def openapi_facts():
    yield from description_facts(json.loads(_served()["/openapi.json"]))
    yield from _drop_in_facts()


def metric_facts():
    return exposition_facts(_served()["/metrics"])


def description_facts(description):
    schemas = description["components"]["schemas"]
    operations = {
        f"{method.upper()} {path}": operation
        for path, methods in description["paths"].items()
        for method, operation in methods.items()
    }
    inputs = _referred_to([each.get("requestBody") for each in operations.values()], schemas)
    for place, operation in operations.items():
        yield from _operation_facts(place, operation)
    for name, schema in schemas.items():
        yield from schema_facts(name, schema, is_input=name in inputs)
    for scheme in description["components"].get("securitySchemes", {}).values():
        yield f"security may be {scheme['type']} {scheme.get('scheme')}"


def exposition_facts(exposition):
    for family in text_string_to_metric_families(exposition):
        for sample in family.samples:
            yield f"{sample.name} is of a {family.type}"
            yield from (f"{sample.name} has label {label}" for label in sample.labels)


def _drop_in_facts():
    """The description leaves out the other servers' routes. Their replies are pinned by their own tests."""
    for route in peers.router.routes:
        yield from (f"{method} {route.path} is a drop-in route" for method in route.methods)
    for form in peers.FORMS:
        peer, schema = form.body.__module__.rpartition(".")[2], form.body.model_json_schema()
        for name, part in schema.get("$defs", {}).items():
            yield from schema_facts(f"{peer}'s {name}", part, is_input=True)
        for path in form.paths:
            yield from (f"{path} takes {peer}'s body by its key {key}" for key in form.keys)
            yield from schema_facts(f"{path} {peer}'s body", schema, is_input=True)


@cache
def _served():
    """After a success, a cut input and a failure, so that every metric has a sample."""
    with tempfile.TemporaryDirectory() as folder, load(save_classifier(folder), max_length=32) as model:
        http = app_client(model, api_key="key", admin_key="admin")
        http.headers["authorization"] = "Bearer key"
        too_long = {"prompt": "why", "response": "word " * 40}
        http.post("/score", json={**too_long, "truncation": "response_end"}).raise_for_status()
        assert http.post("/score", json=too_long).status_code == 422
        return {path: http.get(path).raise_for_status().text for path in ("/openapi.json", "/metrics")}


def _referred_to(value, schemas):
    found = set()
    while new := set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(value))) - found:
        found |= new
        value = [schemas[name] for name in new]
    return found


def _operation_facts(place, operation):
    parameters = operation.get("parameters", ())
    yield f"{place} requires {sorted(each['name'] for each in parameters if each.get('required'))}"
    if "operationId" in operation:
        yield f"{place} has id {operation['operationId']}"
    if operation.get("security") == []:
        yield f"{place} needs no key"
    for each in parameters:
        yield from schema_facts(f"{place} {each['in']} {each['name']}", each["schema"], is_input=True)
    for media, content in operation.get("requestBody", {}).get("content", {}).items():
        yield from schema_facts(f"{place} {media} body", content["schema"], is_input=True)
    for status, response in operation["responses"].items():
        yield f"{place} answers {status}"
        for media, content in response.get("content", {}).items():
            yield from schema_facts(f"{place} {status} {media}", content["schema"], is_input=False)
