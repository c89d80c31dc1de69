"""No request gets a 500. The routes come from the API's own schema, so a new one is covered by itself."""

import json
import socket
from collections import defaultdict
from urllib.parse import urlencode

import pytest
from django.core.handlers.wsgi import WSGIHandler
from django.core.signals import request_finished, request_started
from django.db import close_old_connections
from hypothesis import HealthCheck, Phase, given, settings

from tests.integration.faults.hostile import TEXTS
from tests.support.fake_slurm import job, past_job

pytestmark = pytest.mark.django_db(transaction=True, reset_sequences=True)  # so the first row of a table is 1

EXAMPLES = 10  # for each route: so many valid requests, and so many invalid ones
EXTREMES = {
    "string": [TEXTS["nul"], TEXTS["surrogate"], "x" * 60_000, "9" * 30, "0001-01-01", "9999-12-31"],
    "integer": [-(2**63), 2**31, 10**30],
    "number": [float("nan"), float("inf"), 1e308],
}
USUAL = {"string": "1", "integer": 1, "number": 1, "boolean": False, "array": [], "object": {}}


@pytest.fixture
def admin(slurm, provider, poll, api_of, monkeypatch):
    slurm.jobs += [job(2, "PENDING")]
    slurm.history += [past_job(3, "FAILED")]
    poll()
    resolve = socket.getaddrinfo

    def only_the_stand_in(host, port, *more, **options):
        if f"http://{host}:{port}" != slurm.url:
            raise socket.gaierror("a made-up address must not be called")
        return resolve(host, port, *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
    for signal in (request_started, request_finished):  # one connection for all, as with Django's test client
        signal.disconnect(close_old_connections)
    yield api_of("admin")
    for signal in (request_started, request_finished):
        signal.connect(close_old_connections)


def existing(operation):
    """Path parameters that name a stored row, so that the rest of the request is looked at."""
    names = (item for item in operation.get("parameters", ()) if item["in"] == "path")
    return {item["name"]: 1 if item["schema"].get("type") == "integer" else "hpc" for item in names}


def test_schemathesis_finds_no_500(admin):
    import schemathesis  # slow to import

    described = admin.get("openapi.json")
    schema, app = schemathesis.openapi.from_dict(described), WSGIHandler()
    headers = {"Authorization": admin.client.defaults["HTTP_AUTHORIZATION"]}
    statuses, crashes = defaultdict(set), {}

    def fuzz(path, method, mode):
        quiet = {"database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}

        @settings(max_examples=EXAMPLES, derandomize=True, phases=[Phase.generate], **quiet)
        @given(schema[path][method].as_strategy(mode))
        def call(case):
            for names in {
                json.dumps(item) for item in (case.path_parameters, existing(described["paths"][path][method]))
            }:
                case.path_parameters = json.loads(names)
                status = case.call(app=app, headers=headers).status_code
                statuses[method, path].add(status)
                if status >= 500:
                    crashes[method, path] = ascii((case.path_parameters, case.query, case.body))[:500]

        call()

    # Deleting the provider takes its jobs along, so that comes last.
    for path, methods in sorted(described["paths"].items(), key=lambda item: item[0].endswith("/delete")):
        for method in methods:
            for mode in schemathesis.GenerationMode:
                fuzz(path, method, mode)
    assert not crashes, "\n".join(map(str, crashes.items()))
    assert len(statuses) == sum(map(len, described["paths"].values()))
    assert [route for route, seen in statuses.items() if seen == {401}] == []
    assert {202, 404, 422} <= statuses["post", "/api/v1/jobs/{job_id}/stop"]


class Shapes:
    """Values that fit a schema of the API, but for one extreme."""

    def __init__(self, described):
        self.named = described["components"]["schemas"]

    def resolved(self, shape):
        shape = shape.get("anyOf", [shape])[0]
        return self.named[shape["$ref"].rpartition("/")[2]] if "$ref" in shape else shape

    def usual(self, shape):
        shape = self.resolved(shape)
        if "properties" in shape:
            return {name: self.usual(shape["properties"][name]) for name in shape.get("required", ())}
        if "items" in shape:
            return [self.usual(shape["items"])]
        return "2024-01-01" if shape.get("format") == "date" else shape.get("enum", [USUAL[shape["type"]]])[0]

    def extreme(self, shape):
        shape = self.resolved(shape)
        if "items" in shape:
            return [[value] for value in self.extreme(shape["items"])]
        if shape.get("type") != "object":
            return EXTREMES.get(shape.get("type"), [])
        if "properties" not in shape:
            texts = EXTREMES["string"][:2]
            return [*({text: 1} for text in texts), *({"key": value} for value in (*texts, 10**30))]
        fields = shape["properties"].items()
        return [self.usual(shape) | {name: value} for name, inner in fields for value in self.extreme(inner)]


def query_of(operation):
    asked = [item for item in operation.get("parameters", ()) if item["in"] == "query"]
    return {
        "type": "object",
        "properties": {item["name"]: item["schema"] for item in asked},
        "required": [item["name"] for item in asked if item.get("required")],
    }


@pytest.mark.both_databases
def test_no_extreme_in_any_field_gets_a_500(admin):
    """What a few random examples would seldom hit: each extreme in each field, with the others valid."""
    described = admin.get("openapi.json")
    shapes, crashes, sent = Shapes(described), {}, 0
    admin.client.raise_request_exception = False
    for path, methods in described["paths"].items():
        for method, operation in methods.items():
            ids, query = existing(operation), query_of(operation)
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema")
            body = body or {"type": "object", "properties": {}}
            usual = {"path": ids, "query": shapes.usual(query), "body": json.dumps(shapes.usual(body))}
            changes = [
                *({"path": ids | {name: odd}} for name in ids for odd in (2**63, 10**30, "a%00b", "%ff")),
                *({"query": value} for value in shapes.extreme(query)),
                *({"body": json.dumps(value)} for value in shapes.extreme(body)),
                *({"body": text} for text in ("[" * 10**5, b"\xff", "9" * 5000, "null") if method != "get"),
            ]
            for request in (usual | change for change in changes):
                address = (
                    f"{path.format(**request['path'])}?{urlencode(request['query'], True, errors='surrogatepass')}"
                )
                reply = admin.client.generic(method.upper(), address, request["body"], "application/json")
                sent += 1
                if reply.status_code >= 500:
                    crashes[method, address[:100], request["body"][:100]] = ascii(reply.exc_info and reply.exc_info[1])
    assert not crashes, "\n".join(map(str, crashes.items()))
    assert sent > 500


@pytest.mark.parametrize(("at", "status"), [("2020-01-01T00:00:00-23:53", 200), ("0001-01-01T00:00:00%2B19:00", 422)])
@pytest.mark.both_databases
def test_any_time_is_answered_or_refused(at, status, api):
    assert api.client.get(f"/api/v1/audit?since={at}").status_code == status
