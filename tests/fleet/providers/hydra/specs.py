"""Holding requests and replies against the vendor's Swagger 2.0 files."""

import json
import re
from datetime import datetime
from functools import cache

from tests.support.tools import SAMPLES

FOLDER = SAMPLES.parent / "providers" / "specs"
TYPES = {"string": (str,), "integer": (int,), "number": (int, float), "boolean": (bool,), "array": (list,)}


@cache
def spec_of(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def operation_of(request):
    """The spec, the route's template and its operation, which are None if the vendor has no such route."""
    spec = spec_of("kpanda-v0.49.0" if request.path.startswith("/apis/kpanda.io/") else "hydra-v0.17.0")
    steps = request.path.split("/")
    for template, methods in sorted(spec["paths"].items(), key=lambda item: item[0].count("{")):
        wanted = template.split("/")
        if request.method.lower() in methods and len(wanted) == len(steps):
            pairs = zip(wanted, steps, strict=True)
            if all(part == step or (step and re.fullmatch(r"{\w+}", part)) for part, step in pairs):
                return spec, template, methods[request.method.lower()]
    return spec, None, None


def request_faults(request):
    spec, template, operation = operation_of(request)
    if operation is None:
        return [f"no route {request.method} {request.path}"]
    declared = {(item["in"], item["name"]): item for item in operation.get("parameters", [])}
    steps = zip(template.split("/"), request.path.split("/"), strict=True)
    given = [(("path", part[1:-1]), step) for part, step in steps if part.startswith("{")]
    given += [(("query", name), value) for name, values in request.query.items() for value in values]
    faults = []
    for key, text in given:
        if key not in declared:
            faults.append(f"no parameter {key[1]}")
        else:
            number = declared[key]["type"] == "integer" and re.fullmatch(r"-?\d+", text)
            faults += value_faults(spec, declared[key], int(text) if number else text, key[1])
    if body := declared.get(("body", "body")):
        faults += value_faults(spec, body["schema"], request.json, "body")
    elif request.body:
        faults.append("no body is taken")
    return [f"{template}: {fault}" for fault in faults]


def reply_faults(request, status, body):
    spec, template, operation = operation_of(request)
    schema = operation["responses"]["200" if status == 200 else "default"]["schema"]
    return [f"{template}: {fault}" for fault in value_faults(spec, schema, body, "reply")]


def value_faults(spec, schema, value, where):
    if "$ref" in schema:
        schema = spec["definitions"][schema["$ref"].rpartition("/")[2]]
    kind = schema.get("type", "object")
    if kind == "number" and value in ("NaN", "Infinity", "-Infinity"):  # as protobuf's JSON writes them
        return []
    if type(value) not in TYPES.get(kind, (dict,)):
        return [f"{where} is not of type {kind}"]
    if value not in schema.get("enum", [value]) or (kind == "string" and not _has_format(value, schema.get("format"))):
        return [f"{where} cannot be {value!r}"]
    if kind == "array":
        return [fault for item in value for fault in value_faults(spec, schema["items"], item, f"{where}[]")]
    if kind != "object" or not schema.keys() & {"properties", "additionalProperties"}:
        return []
    faults = []
    for name, item in value.items():
        field = schema.get("properties", {}).get(name, schema.get("additionalProperties"))
        faults += [f"no field {where}.{name}"] if field is None else value_faults(spec, field, item, f"{where}.{name}")
    return faults


def _has_format(text, name):
    try:
        {"int64": int, "date-time": datetime.fromisoformat}.get(name, str)(text)
    except ValueError:
        return False
    return True
