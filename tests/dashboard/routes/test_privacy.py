"""Everything of Zelda's has "zelda" in it. Every route that can be read is searched for that word."""

import re
from itertools import chain

import pytest
from django.utils import timezone

from dashboard.alerts.models import Alert
from dashboard.cli import displays
from dashboard.reservation_requests.models import ReservationRequest
from dashboard.wall.models import Display
from fleet.models import Action, Feed, ProjectSource, Quota, Reservation
from fleet.providers.base import Ability
from fleet.providers.reports import LogTail
from jobs.models import GpuUse, Job, Sweep
from jobs.usage.models import Budget
from tests.dashboard.routes.table import ROUTES
from tests.support.projects import WAYS, list_project, make_lead
from tests.support.readings import card
from tests.support.reruns import array_with_a_bad_node
from tests.support.scripted import ago, batch, quota, server
from tests.support.web import words

MORE = {
    "search": ["/search/?q=zel", "/jobs/?q=zel&state=all", "/jobs/?node=gpu01&provider=hpc", "/actions/?q=zel"],
    "projects": ["/projects/zelda-lab/", "/projects/?q=zel", "/api/v1/projects/zelda-lab", "/api/v1/projects?q=zel"],
    "dialogs": ["/jobs/act/stop/?id={job}", "/quotas/act/set_quota/?id={quota}"],
    "usage": [f"/usage/?by={by}" for by in ("owner", "project")],
    "API": ["/api/v1/jobs?q=zel", "/api/v1/usage?by=project", "/api/v1/jobs/preview?verb=stop&id={job}"],
}


@pytest.fixture
def ids(slurm, provider, script, poll, measure, api, person):
    alice = slurm.jobs[0]
    slurm.jobs[0] = alice | {"job_id": 2, "user_name": "zelda", "name": "zelda-run", "account": "zelda-lab"}
    slurm.jobs += [it | {"user_name": "zelda", "name": "zelda-sweep"} for it in array_with_a_bad_node()]
    script.jobs = [batch("mine"), server("zelda/", "running", owner="zelda"), server("zelda/2", owner="zelda")]
    script.quotas = [quota("zelda", limit=4, used=4, members=("zelda",)), quota("own", members=("alice",))]
    script.quotas[1].details = {"Fair-share": "alice 0.50, zelda 0.25"}  # as Slurm's has for an account
    script.abilities, script.log = {"stop": Ability()}, LogTail(text="zelda")
    poll()
    for seconds in (30, 0):
        measure({"gpu01": [card(0, 0, xid=48), card(3, workloads=("zelda/pod",))]}, ago=seconds)
    job = Job.objects.get(native_id="2")
    assert GpuUse.objects.filter(attempt__job=job).update(idle_gpus=1, idle_streak_seconds=600)
    assert api.post(f"jobs/{job.pk}/metrics", {"step": 1}).status_code == 200
    assert api.ask(2, "stop").status_code == api.ask("mine", "stop").status_code == 202
    Feed.objects.update(notices=["Skipped job zelda/3"])
    hers = Reservation.objects.create(provider=provider, name="zelda-paper", starts_at=ago(60), maintenance=False)
    Budget.objects.create(user=person("researcher", "zelda"), gpu_hours=1)
    now = timezone.now()
    alert = Alert.objects.create(kind="idle", severity="warning", title="zelda is idle", seen_at=now, raised_at=now)
    alert.people.add(person("researcher", "zelda"))
    found = {"job": job, "other_job": job, "alert": alert, "reservation": hers, "quota": Quota.objects.get(key="zelda")}
    found |= {"node": provider.nodes.get(name="gpu01"), "action": Action.objects.get(target_id=job.pk)}
    found["sweep"] = Sweep.objects.get()
    asked = {"provider": provider, "gpus": 1, "starts_at": ago(-3600), "ends_at": ago(-7200), "reason": "zelda's paper"}
    found["gpu_request"] = ReservationRequest.objects.create(user=person("researcher", "zelda"), **asked)
    return {name: item.pk for name, item in found.items()}


def naming_her(ids, browser, api, sought=b"zelda", also=()):
    """The addresses, and their fragments, whose answer names her."""
    paths = [line.split()[1] for line in ROUTES if line.startswith("GET") and "/admin/" not in line]
    found = set()
    for path in [*paths, *chain(*MORE.values()), *also]:
        address = re.sub(r"{(\w+)}", lambda name: str(ids.get(name[1], 0)), path)
        for mark, headers in [("", {}), ("fragment of ", {"HX-Request": "true"})][: 1 if "/api/" in path else 2]:
            client = api.client if "/api/" in path else browser
            if re.search(sought, client.get(address, headers=headers).getvalue()):
                found.add(mark + path)
    return found


def test_no_page_fragment_search_export_or_api_reply_names_another_person(ids, browse, api_of, settings):
    alice = browse("researcher", "alice"), api_of("researcher", "alice")
    openly = naming_her(ids, *alice)
    pages = [
        "/",
        "/jobs/",
        "/jobs/{job}/",
        "/servers/",
        "/nodes/{node}/",
        "/quotas/",
        "/actions/",
        "/alerts/",
        "/sweeps/{sweep}/",
    ]
    lists = [f"/api/v1/{name}" for name in ("jobs", "gpus", "quotas", "actions", "alerts", "sweeps")]
    expected = [*pages, *(f"fragment of {page}" for page in pages), *lists, *chain(*MORE.values())]
    assert set(expected) - openly == set()
    assert any("csv" in path for path in openly)
    settings.PRIVATE_JOBS = True
    assert naming_her(ids, *alice) == set()
    assert naming_her(ids, browse("viewer"), api_of("viewer")) == set()
    assert naming_her(ids, browse("operator"), api_of("operator")) >= openly


@pytest.mark.parametrize("way", WAYS)
def test_a_lead_learns_her_name_only_if_she_works_in_their_project(
    way, ids, provider, person, browse, api_of, settings
):
    settings.PRIVATE_JOBS = True
    Job.objects.filter(sweep=ids["sweep"]).update(project="zelda-lab")
    Sweep.objects.update(project="zelda-lab")
    ProjectSource.objects.update(members=[])
    list_project(provider, "school")
    list_project(provider, "zelda-lab", parent="school", members=["zelda"])
    list_project(provider, "robots", parent="school")
    lead = make_lead(person("researcher", "lena"), "robots", provider, way)
    lena = browse("researcher", "lena"), api_of("researcher", "lena")
    assert naming_her(ids, *lena) == set()
    make_lead(lead, "school", provider, way)
    pages = ["/jobs/", "/jobs/{job}/", "/nodes/{node}/", "/actions/", "/sweeps/{sweep}/"]
    lists = [f"/api/v1/{name}" for name in ("jobs", "actions", "audit", "sweeps")]
    expected = [*pages, *(f"fragment of {page}" for page in pages), *lists, *MORE["search"], *MORE["API"]]
    assert set(expected) - naming_her(ids, *lena) == set()


def test_a_lead_learns_nothing_of_what_a_member_does_elsewhere(
    ids, provider, slurm, poll, person, browse, api_of, settings
):
    slurm.jobs.append(slurm.jobs[0] | {"job_id": 3, "name": "arm", "account": "robots"})
    poll("jobs")
    list_project(provider, "school")
    for name in ("zelda-lab", "robots"):
        list_project(provider, name, parent="school", members=["zelda"])
    make_lead(person("researcher", "lena"), "robots", provider, "coordinator")
    lena, elsewhere = (browse("researcher", "lena"), api_of("researcher", "lena")), rb"zelda(-\w|/2|'s|&#x27;s)"
    pages = ["people/zelda", "projects/school", "projects/robots"]
    also = [*(f"/{page}/" for page in pages), *(f"/api/v1/{page}" for page in pages)]
    also += ["/jobs/?person=zelda&state=all", "/api/v1/jobs?project=school", "/usage/?by=project&person=zelda"]
    assert {"/people/zelda/", "/projects/school/", *also[-3:]} <= naming_her(ids, *lena, elsewhere, also)
    settings.PRIVATE_JOBS = True
    assert naming_her(ids, *lena, elsewhere, also) == set()
    assert "zelda" in words(lena[0].get("/people/zelda/"))


def test_a_failing_polls_error_names_no_one(ids, browse, api_of, settings):
    settings.PRIVATE_JOBS = True
    Feed.objects.update(failures=1, error="The token may not see the server zelda/", succeeded_at=ago(86_400))
    assert naming_her(ids, browse("viewer"), api_of("viewer")) == set()
    assert "zelda/" in api_of("admin").items("providers")[0]["error"]
    assert "zelda/" in browse("admin").get("/providers/").text


def test_their_own_work_and_everyones_load_stay(ids, browse, api_of, settings):
    settings.PRIVATE_JOBS = True
    alice, api = browse("researcher", "alice"), api_of("researcher", "alice")
    assert {job["owner"] for job in api.items("jobs")} == {"alice"}
    assert [action["actor"] for action in api.items("actions")] == ["operator"]
    assert [item["key"] for item in api.items("quotas")] == ["own"]
    assert alice.get(f"/jobs/{api.job('mine')['id']}/").status_code == 200
    assert api.client.get(f"/api/v1/jobs/{ids['job']}/metrics").status_code == 404
    assert alice.get("/").context["running"] == browse("operator").get("/").context["running"]
    node = words(alice.get(f"/nodes/{ids['node']}/"))
    assert "Someone else" in node and "1 job of other people runs here" in node


def test_a_wall_display_follows_the_setting_unless_told_otherwise(browse, settings, monkeypatch):
    monkeypatch.setattr(displays, "start_django", lambda: None)
    for name, hide_names in {"Lobby": None, "Office": False, "Street": True}.items():
        displays.add_display(name, hide_names=hide_names)
    assert [display.name for display in Display.objects.all() if display.hides_names] == ["Street"]
    settings.PRIVATE_JOBS = True
    assert [display.name for display in Display.objects.all() if display.hides_names] == ["Lobby", "Street"]
    displays.set_names("Office", displays.NamesChoice.FOLLOW)
    assert Display.objects.get(name="Office").hides_names
    form = browse("admin").get("/displays/add/")
    assert form.context["form"]["names"].value() == "follow" and "Privacy is on" in words(form)
