"""The adapter as a whole: roles, older versions, secrets, pages and incomplete replies."""

import logging

import pytest
from django.apps import apps

from fleet import config
from fleet.models import Node
from jobs.models import Job
from tests.standins.dhbw import ADA, problem
from tests.support.stored import everything
from tests.support.web import dialog, press, words


def not_offered(provider):
    assert [feed.error for feed in provider.feeds.all() if feed.failures] == []
    return {feed.name for feed in provider.feeds.all() if not feed.offered}


def findings(provider, cloud):
    return config.test_connection(provider.adapter_class, cloud.settings())


@pytest.mark.parametrize(("role", "sees_others"), [("manager", True), ("member", False)])
def test_a_plain_users_token(cloud, connect, api, role, sees_others):
    cloud.role, cloud.projects["vision"]["role"] = "user", role
    provider = connect()
    assert not_offered(provider) == {"nodes", "machines", "storage"}
    assert not api.items("providers")[0]["stale"]
    assert ("j-queued" in {job["native_id"] for job in api.items("jobs")}) == sees_others
    keys = {quota["key"] for quota in api.items("quotas")}
    assert ("hours:project/vision" in keys, "hours:own/vision" in keys) == (sees_others, True)
    assert [panel.title for panel in provider.offline_adapter().panels()] == ["GPU classes"]
    assert [finding.level for finding in findings(provider, cloud)] == ["ok", "warning", "warning", "warning"]


def test_a_token_with_no_project(cloud, connect, api):
    cloud.role, cloud.projects = "user", {}
    assert "servers" in not_offered(connect())
    assert "needs a project" in api.items("providers")[0]["blocked_actions"]["start_server"]


def test_an_older_version(cloud, connect, api, poll, work):
    cloud.old = True
    provider = connect()
    assert not_offered(provider) == {"jobs", "nodes", "hours", "storage"}
    assert api.quota("vision/gpu_hours/general-medium/30d")["reserved"] is None
    assert work(api.ask("vision-gpu", "rerun")).state == "confirmed"
    poll()
    assert not_offered(provider) == {"jobs", "nodes", "hours", "storage"}
    assert api.job("vision-gpu")["state"] == "starting"


def test_a_wrong_address_does_not_pass_for_features_that_are_off(cloud, connect, api):
    cloud.fault = lambda request: (404, b"404 page not found")
    provider = connect()
    assert api.items("providers")[0]["stale"]
    assert "address of the API" in findings(provider, cloud)[0].text


@pytest.mark.parametrize("has_jobs", [True, False])
def test_an_identity_that_names_nobody(cloud, connect, api, work, has_jobs):
    cloud.fault = lambda request: (200, {}) if request.path == "/v1/me" else None
    cloud.jobs = cloud.jobs if has_jobs else {}
    provider = connect()
    assert not api.items("providers")[0]["stale"]
    assert provider.offline_adapter().token_owner() == (ADA if has_jobs else None)
    assert api.quota("vision/server_hours/24h/person")["subject"] == (ADA if has_jobs else "the token's owner")
    assert work(api.ask("vision-gpu", "stop")).state == "confirmed"
    assert (
        work(api.post(f"providers/{provider.pk}/start_server", {"params": {"option": "vision/cpu"}})).state
        == "confirmed"
    )


def test_reading_writes_nothing(cloud, uni, poll):
    poll()
    findings(uni, cloud)
    assert cloud.writes == []


def test_planted_secrets_are_kept_nowhere(cloud, uni, api, poll, work, caplog):
    def fault(request):
        if request.path == "/v1/fleet":
            return problem(500, "internal", "Cannot use PLANTED-enrolment-token")
        return problem(409, "refused", f"Cannot run {request.json['command']}") if request.method == "POST" else None

    def everything():
        return repr([list(model.objects.values()) for model in apps.get_models()]) + caplog.text

    caplog.set_level(logging.DEBUG)
    assert work(api.ask("j-failed", "rerun")).state == "confirmed"
    assert work(api.ask_node("studio (C02A)", "drain", {"reason": "fan"})).state == "confirmed"
    cloud.fault = fault
    assert work(api.ask("j-failed", "rerun")).state == "failed"
    poll()
    assert "HTTP 500" in uni.feeds.get(name="machines").error
    kept = everything() + repr(findings(uni, cloud))
    assert "studio (C02A)" in kept
    assert "PLANTED-" not in kept
    assert cloud.token not in kept


def job(native_id):
    return Job.objects.filter(native_id=native_id).latest("pk").pk


def test_the_pages_show_what_is_reported(cloud, connect, poll, browse):
    cloud.add_server("speech-gpu", "speech", "gpu")
    cloud.step("speech-gpu", 45, "Pulling image")
    connect()
    client = browse("admin")
    expected = {
        "/servers/": ("vision-gpu", "speech-gpu", "Pulling image", "45", "Start a server"),
        "/jobs/": ("j-running", "Position 2 in its queue"),
        f"/jobs/{job('j-running')}/": ("general-medium", "Can be evicted", "DHBW Cloud cannot extend a job"),
        f"/jobs/{job('j-running')}/log/": ("epoch 2: loss 0.7",),
        f"/jobs/{job('speech-gpu')}/": ("Server requested", "Pulling image"),
        "/nodes/": ("gpu-01", "studio (C02A)"),
        f"/nodes/{Node.objects.get(name='gpu-01').pk}/": ("Suggested tier", "Take out"),
        "/quotas/": ("GPU-hours on general-medium", "131.5", "Storage", "41.5", "GPU-hours used in vision"),
        "/providers/": ("GPU pools", "General · medium", "Occupancy", "50%"),
    }
    shown = {path: words(client.get(path)) for path in expected}
    assert [(path, text) for path in expected for text in expected[path] if text not in shown[path]] == []
    assert "PLANTED-" not in "".join(shown.values())


def test_every_action_works_through_its_dialog(cloud, connect, browse):
    cloud.add_server("speech-gpu", "speech", "gpu", ready=True)
    provider, client = connect(), browse("operator")
    nodes = dict(Node.objects.values_list("name", "pk"))
    assert "up to 4 GPU-hours of the budget of vision" in words(dialog(client, "job", job("j-failed"), "rerun"))
    presses = (
        ("provider", provider.pk, "start_server", {"param_option": "vision/cpu"}),
        ("job", job("speech-gpu"), "rerun", {"param_gpu_class": "general-large"}),
        ("job", job("vision-gpu"), "stop", {}),
        ("job", job("j-running"), "stop", {}),
        ("job", job("j-failed"), "rerun", {}),
        ("node", nodes["gpu-01"], "drain", {"reason": "fan"}),
        ("node", nodes["gpu-01"], "resume", {}),
        ("node", nodes["gpu-02"], "resume", {"param_assignment": "lab/large"}),
        ("node", nodes["studio (C02A)"], "drain", {"reason": "fan"}),
        ("node", nodes["studio (C02A)"], "resume", {}),
    )
    before = dict(cloud.nodes["gpu-01"]["assignment"])
    for target, pk, verb, typed in presses:
        action = press(client, target, pk, verb, **typed)
        assert (action.verb, action.target_id, action.state) == (verb, pk, "confirmed"), action.message
    assert set(cloud.servers) == {"vision-cpu", "speech-gpu"}
    assert cloud.nodes["gpu-01"]["assignment"] == before
    assert len(cloud.writes) == len(presses) + 1  # a server's rerun is two calls


def test_under_privacy_only_the_tokens_owner_sees_their_name_and_projects(uni, person, browse, api_of, settings):
    def shown(name):
        pages = ("/", "/servers/", "/quotas/", "/providers/", f"/servers/act/start_server/?id={uni.pk}")
        seen = [browse("researcher", name).get(page).text for page in pages]
        seen += [str(api_of("researcher", name).get(route)) for route in ("providers", "quotas", "nodes", "jobs")]
        return [word for word in (uni.facts["owner"], "vision/") if word in "".join(seen)]

    settings.PRIVATE_JOBS = True
    uni.identities.create(user=person("researcher", "owner"), username=uni.facts["owner"])
    assert (len(shown("owner")), shown("outsider")) == (2, [])


def test_projects_that_the_platform_cannot_read(cloud, connect, poll):
    cloud.role = "user"
    connect()
    before = everything()
    assert before[0]["j-queued"] == "queued"  # Bob's, which Ada sees as a manager
    cloud.projects_unreadable = True
    poll("jobs", "quotas", "hours")
    assert everything() == before


@pytest.mark.parametrize(
    ("feed", "path", "reply"),
    [
        ("servers", "/v1/gpu/servers", (200, {"items": [], "total": 0})),
        ("jobs", "/v1/gpu/jobs", (200, {"items": None, "total": 0})),
        ("nodes", "/v1/gpu/fleet", (200, {"nodes": []})),
        ("machines", "/v1/fleet", (200, {"peers": None})),
        ("storage", "/v1/workspaces/storage", (200, {"dirs": None, "dirs_at": "2026-01-01T00:00:00Z"})),
        ("hours", "/v1/workspaces/gpu-hours", problem(404, "not_found", "Not found.")),
        ("hours", "/v1/workspaces/usage/me", problem(403, "forbidden", "No.")),
    ],
)
def test_one_list_that_is_missing(cloud, uni, poll, feed, path, reply):
    before = everything()
    cloud.fault = lambda request: request.path == path and reply
    poll(feed)
    assert everything() == before


def test_a_project_that_refuses_its_jobs(cloud, uni, poll):
    before = everything()
    hidden = problem(404, "not_found", "Not found.")
    cloud.fault = lambda request: (request.param("project") == "vision" or "j-queued" in request.path) and hidden
    poll("jobs")
    assert everything() == before
