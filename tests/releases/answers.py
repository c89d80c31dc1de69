"""`python -m tests.releases.answers` prints what the gpudeck in GPUDECK_HOME knows, as JSON. It calls no provider."""

import json

from dashboard.cli.startup import start_django

TOKEN = "gpd_only-for-stored-test-databases"
PASSWORD = "correct-horse-battery"
# Fields that do not change as time passes.
FIELDS = {
    "providers": "name kind site",
    "jobs": "id provider native_id label name owner project state gpus nodes submitted_at started_at ended_at deadline",
    "nodes": "id name site gpus_total",
    "gpus": "node index uuid model",
    "quotas": "provider subject unit limit used",
    "actions": "id verb actor state params target_label requested_at",
}
PAGES = (
    "/",
    "/usage/",
    "/displays/",
    "/jobs/?state=all",
    "/jobs/1/",
    "/nodes/",
    "/nodes/1/",
    "/quotas/",
    "/actions/",
    "/providers/",
)


def all_models():
    from django.apps import apps

    return [model for model in apps.get_models(include_auto_created=True) if not model._meta.proxy]


def answers():
    from django.contrib.auth import authenticate
    from django.test import Client

    from dashboard.ops.keys import encrypted_values
    from fleet import encryption
    from fleet.metrics import frames
    from fleet.models import Chunk

    found = {"rows": {model._meta.db_table: model._base_manager.count() for model in all_models()}}
    client = Client(headers={"Authorization": f"Bearer {TOKEN}", "Host": "localhost"})
    for route, names in FIELDS.items():
        items = client.get(f"/api/v1/{route}").json()["items"]
        found[route] = [{name: item[name] for name in names.split()} for item in items]
    ended = next(job for job in found["jobs"] if job["owner"] == "bob")  # the others' hours go on growing
    days = {"from": ended["started_at"][:10], "to": ended["ended_at"][:10]}
    used = client.get("/api/v1/usage", days | {"by": "owner"}).json()["items"]
    found["usage"] = {item["key"]: item["gpu_hours"] for item in used if item["key"] == "bob"}
    found["training"] = {name: client.get("/api/v1/jobs/1/metrics").json()[name] for name in ("step", "loss_points")}
    found["readings"] = [len(frames.unpack(bytes(chunk.data))) for chunk in Chunk.objects.order_by("pk")]
    found["credentials"] = {str(stored): encryption.decrypt(stored.value) for stored in encrypted_values()}
    client.force_login(authenticate(username="ada", password=PASSWORD))
    found["pages"] = {path: client.get(path).status_code for path in PAGES}
    return found


if __name__ == "__main__":
    start_django()
    print(json.dumps(answers()))
