"""Builds the Helm chart's schema: its own values, and the settings that the source declares."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from rewardserve.models.config.engine import EngineSettings
from rewardserve.models.config.settings import COMMON_KEYS, ModelSettings
from rewardserve.models.config.transforms import Standardise, Transform
from rewardserve.models.core.options import COMMON_OPTIONS, Options
from rewardserve.models.kinds import all_kinds
from rewardserve.models.kinds.hybrid import Component, Gate
from rewardserve.models.rules.base import all_rules
from rewardserve.serve.config.scaling import MOST_FRONT_ENDS
from rewardserve.serve.config.settings import ServiceSettings

Schema = dict[str, Any]

JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}
TEXT, SWITCH, OBJECT = {"type": "string"}, {"type": "boolean"}, {"type": "object"}
TEXTS = {"type": "object", "additionalProperties": TEXT}
GPUS = {"type": "number", "minimum": 0, "anyOf": [{"type": "integer"}, {"minimum": 0.0001, "maximum": 1}]}
VOLUME_SOURCES = "persistentVolumeClaim ephemeral emptyDir hostPath nfs csi configMap secret projected image"


def closed(properties: Mapping[str, Schema], *required: str) -> Schema:
    needs = {"required": list(required)} if required else {}
    return {"type": "object", "additionalProperties": False, "properties": dict(properties), **needs}


def keys(names: str) -> Schema:
    """For a Kubernetes object, whose values the API server checks."""
    return closed({name: {} for name in names.split()})


def listing(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def count(least: int) -> Schema:
    return {"type": "integer", "minimum": least}


def one_of(*choices: str) -> Schema:
    return {"enum": list(choices)}


def either(*schemas: Schema) -> Schema:
    """Uses anyOf only where it must, as Helm explains a plain schema better."""
    distinct = [schema for index, schema in enumerate(schemas) if schema not in schemas[:index]]
    if {} in distinct or len(distinct) == 1:
        return min(distinct, key=len)
    plain = [schema for schema in distinct if list(schema) == ["type"]]
    rich = [schema for schema in distinct if schema not in plain]
    if len(rich) == 1 and "enum" in rich[0] and plain == [{"type": "null"}]:
        return {"enum": list(dict.fromkeys([*rich[0]["enum"], None]))}
    if len(rich) > 1 or any("type" not in schema for schema in rich):
        return {"anyOf": distinct}
    types = [[each["type"]] if isinstance(each["type"], str) else each["type"] for each in distinct]
    return {**(rich[0] if rich else {}), "type": sorted({name for names in types for name in names})}


def optional(schema: Schema) -> Schema:
    return either(schema, {"type": "null"})


def of_hint(hint: Any) -> Schema:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return either(*map(of_hint, arguments))
    if origin is Literal:
        return one_of(*arguments)
    if origin in (Sequence, list, tuple):
        return listing(of_hint(arguments[0]))
    if origin in (Mapping, dict):
        return {"type": "object", "additionalProperties": of_hint(arguments[1])}
    return {"type": JSON_TYPES[hint]} if hint in JSON_TYPES else {}


def fields_of(record: Any) -> dict[str, Schema]:
    hints = get_type_hints(record)
    return {each.name: optional(of_hint(hints[each.name])) for each in fields(record)}


def merged(records: Sequence[Any]) -> dict[str, Schema]:
    declared = [fields_of(record) for record in records]
    names = sorted({name for each in declared for name in each})
    schemas = {name: either(*(each[name] for each in declared if name in each)) for name in names}
    return {**schemas, "aggregate": optional(TEXT)}  # Its choices differ by kind.


def transform() -> Schema:
    named = {each.name: optional(closed(fields_of(each))) for each in Transform.__subclasses__()}
    with_settings = {**closed(named), "minProperties": 1, "maxProperties": 1}
    return {"if": TEXT, "then": one_of(*named), "else": with_settings}


def kind_keys() -> dict[str, Schema]:
    component = closed({**fields_of(Component), "gate": optional(closed(fields_of(Gate)))}, "model")
    return {
        **merged([*(kind.Settings for kind in all_kinds().values()), *all_rules().values()]),
        "rule": one_of(*sorted(all_rules())),
        "components": listing(either(component, TEXT)),
        "scales": optional({**OBJECT, "additionalProperties": closed(fields_of(Standardise))}),
    }


def only_for(key: str, value: str, own: Sequence[str]) -> Schema:
    """Where `key` has this value, the other kinds' or rules' keys are refused."""
    return {
        "if": {"required": [key], "properties": {key: {"const": value}}},
        "then": {"propertyNames": one_of(*COMMON_KEYS, *own)},
    }


def options() -> dict[str, Schema]:
    common = {name: fields_of(Options)[name] for name in COMMON_OPTIONS}
    return {**common, **merged([kind.OwnOptions for kind in all_kinds().values()])}


def model() -> Schema:
    declared = {**fields_of(ModelSettings), **fields_of(EngineSettings)}
    properties = {
        **{key: declared[key] for key in COMMON_KEYS},
        "kind": optional(one_of(*sorted(all_kinds()))),
        "defaults": optional(closed(options())),
        "transforms": optional(listing(transform())),
        "placement": optional(closed({"gpus": GPUS, "replicas": count(1)}, "gpus")),
        **kind_keys(),
    }
    kinds = [only_for("kind", name, kind.setting_names()) for name, kind in sorted(all_kinds().items())]
    rules = [only_for("rule", name, ["rule", *fields_of(rule)]) for name, rule in sorted(all_rules().items())]
    named = [{"required": ["path"]}, {"required": ["name", "kind"]}]
    return {**closed(properties), "anyOf": named, "allOf": kinds + rules}


def server() -> Schema:
    return closed({each.name: optional(of_hint(each.type)) for each in ServiceSettings.declared()})


def pods() -> dict[str, Schema]:
    amounts = {**OBJECT, "additionalProperties": {"type": ["string", "number"]}}
    place = {
        "resources": closed({"requests": amounts, "limits": amounts}),
        "nodeSelector": TEXTS,
        "tolerations": listing(keys("key operator value effect tolerationSeconds")),
        "affinity": keys("nodeAffinity podAffinity podAntiAffinity"),
    }
    from_secrets = one_of(
        "REWARDSERVE_API_KEY", "REWARDSERVE_ADMIN_KEY", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "RAY_AUTH_TOKEN"
    )
    source = keys("secretKeyRef configMapKeyRef fieldRef resourceFieldRef")
    variable = closed({"name": {**TEXT, "not": from_secrets}, "value": TEXT, "valueFrom": source}, "name")
    security = "runAsNonRoot runAsUser runAsGroup seccompProfile seLinuxOptions appArmorProfile"
    spread = {"topologySpreadConstraints": listing(OBJECT)}
    return {
        "worker": closed({**place, **spread, "gpuResource": TEXT, "runtimeClassName": TEXT}),
        "head": closed(place),
        "pod": closed(
            {
                # KubeRay's Services find the head by the value that the operator gives this label.
                "labels": {**TEXTS, "propertyNames": {"not": {"const": "app.kubernetes.io/name"}}},
                "annotations": TEXTS,
                "env": listing(variable),
                "serviceAccountName": TEXT,
                "priorityClassName": TEXT,
                "securityContext": keys(f"{security} fsGroup fsGroupChangePolicy supplementalGroups sysctls"),
                "containerSecurityContext": keys(
                    f"{security} allowPrivilegeEscalation readOnlyRootFilesystem capabilities procMount"
                ),
            }
        ),
    }


def network() -> dict[str, Schema]:
    port = {**count(1), "maximum": 65535}
    service = {"type": one_of("ClusterIP", "NodePort", "LoadBalancer"), "port": port, "annotations": TEXTS}
    ingress = {
        "enabled": SWITCH,
        "host": TEXT,
        "className": TEXT,
        "tlsSecretName": TEXT,
        "annotations": TEXTS,
    }
    peers = listing(keys("podSelector namespaceSelector ipBlock"))
    return {
        "service": closed(service),
        "ingress": closed(ingress),
        "networkPolicy": closed({"enabled": SWITCH, "clients": peers, "operatorNamespace": TEXT}),
    }


def values() -> Schema:
    secret = closed({"secretName": TEXT, "key": TEXT})
    volume = {**keys(VOLUME_SOURCES), "maxProperties": 1}
    tuning = {
        "targetQueuedTokens": count(1),
        "upscaleDelaySeconds": count(0),
        "downscaleDelaySeconds": count(0),
    }
    autoscaling = closed({"maxReplicas": count(1), **tuning})
    front_ends = {"if": TEXT, "then": one_of("auto"), "else": {**count(0), "maximum": MOST_FRONT_ENDS}}
    per_replica = {"gpus": GPUS, "cpus": count(1), "memoryGi": count(1), "frontEnds": front_ends}
    image = {"repository": TEXT, "tag": TEXT, "pullSecrets": listing(TEXT), "rayVersion": TEXT}
    monitoring = {"serviceMonitor": SWITCH, "alerts": SWITCH, "dashboard": SWITCH}
    properties = {
        "models": {**listing(model()), "minItems": 1},
        "default": TEXT,
        "server": server(),
        "mode": one_of("RayService", "Deployment"),
        "replicas": count(1),
        "autoscaling": {**autoscaling, "dependencies": {key: ["maxReplicas"] for key in tuning}},
        "perReplica": closed(per_replica, "gpus", "cpus", "memoryGi"),
        "image": closed({**image, "pullPolicy": one_of("Always", "IfNotPresent", "Never")}),
        "apiKey": secret,
        "adminKey": secret,
        "hubToken": secret,
        "rayToken": closed({"secretName": TEXT}),
        "allowAnonymous": SWITCH,
        "volumes": closed(dict.fromkeys(("cache", "checkpoints", "rules", "state"), volume)),
        "upgradeStrategy": one_of("NewCluster", "Recreate"),
        "restartToken": {"type": ["string", "integer"]},
        "drainSeconds": count(1),
        "startupSeconds": count(1),
        **pods(),
        **network(),
        "disruptionBudget": closed(
            {"enabled": SWITCH, "maxUnavailableWorkers": count(0), "protectHead": SWITCH}
        ),
        "monitoring": closed({**monitoring, "interval": TEXT, "labels": TEXTS}),
        "test": closed({"model": TEXT, "pair": OBJECT}),
        "fullnameOverride": TEXT,
        "global": OBJECT,  # Helm adds it to a subchart's values.
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "Written by `make generate`.",
        **closed(properties, "models"),
    }
