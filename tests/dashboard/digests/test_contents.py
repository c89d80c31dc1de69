from datetime import date, timedelta

import pytest
from django.db.models import F
from django.utils import timezone

from fleet.models import Feed, Provider, Quota
from jobs.failures.models import Failure
from jobs.sync.ingest import store_jobs
from jobs.usage import ledger
from jobs.usage.figures import HOUR
from jobs.usage.models import Budget, Price, UsageRun
from tests.jobs.usage.helpers import past
from tests.support.projects import make_lead, state_project
from tests.support.scripted import quota
from tests.support.web import words

pytestmark = pytest.mark.usefixtures("cloud")


@pytest.fixture
def body(api_of):
    return lambda name: api_of("researcher", name).get("digest")["body"]


@pytest.mark.both_databases
@pytest.mark.parametrize("private", [False, True])
def test_a_lead_reads_of_their_projects_and_of_no_other(body, settings, private):
    settings.PRIVATE_JOBS = private
    Failure.objects.filter(job__project="speech").update(kind="gpu_memory")
    Failure.objects.filter(job__project="law").update(kind="disk_full")

    def measure(run):
        run.measured, run.used, run.idle = 40 * HOUR, 10 * HOUR, 25 * HOUR

    ledger.amend(UsageRun.objects.filter(native_id="1").values_list("pk", flat=True), measure)

    assert body("alice").splitlines() == [
        "Project science",
        "---------------",
        "GPU-hours: 43.0, after 5.0 the week before.",
        "  Most: bob (40.0), carol (3.0).",
        "Cost: 86.00 EUR.",
        "Waste: 25.0 of 40.0 measured GPU-hours were idle. The GPUs were 25% busy on average.",
        "  Most idle: bob (25.0).",
        "Failures: 1 of the 2 jobs that ended failed.",
        "  Mostly: GPU memory ran out.",
        "Runs out: Nothing that gpudeck can foresee, in the next 14 days.",
    ]


def test_a_person_reads_of_their_own_jobs_and_of_what_is_not_known(body):
    Price.objects.all().delete()

    assert body("bob").splitlines()[:6] == [
        "Your own jobs",
        "-------------",
        "GPU-hours: 43.0, after 5.0 the week before.",
        "Cost: Not known: 43.0 GPU-hours have no price.",
        "Waste: Not known, because the GPUs' use was not measured.",
        "Failures: None of the 2 jobs that ended failed.",
    ]


def test_a_coordinator_reads_only_of_their_providers_part(cloud, add_script, person, body):
    add_script("other")
    job = past("1", "2024-03-26 08:00", "2024-03-26 09:00", owner="stranger", project="law", gpus=100)
    store_jobs(Provider.objects.get(name="other"), [job], timezone.now())
    Budget.objects.create(project="law", gpu_hours=1, period="dates", first_day="2024-03-01", last_day="2024-12-31")
    make_lead(person("researcher", "erin"), "law", cloud, "coordinator")

    text = body("erin")

    assert text.startswith("Project law, at cloud\n")
    assert "GPU-hours: 4.0.\n" in text
    assert "stranger" not in text
    assert "budget" not in text


def test_a_project_is_told_once_though_an_admin_has_put_another_above_it(cloud, person, body):
    make_lead(person("researcher", "erin"), "science", cloud, "coordinator")
    state_project("Seeing", parent="science")
    state_project("vision", parent="Seeing")

    assert [line for line in body("erin").splitlines() if line.startswith("Project")] == ["Project science"]


def test_it_names_what_runs_out_soon(script, poll, body):
    def grant(project, hours, last_day=date(2024, 12, 31)):
        days = {"first_day": date(2024, 3, 19), "last_day": last_day}
        Budget.objects.create(project=project, gpu_hours=hours, period="dates", **days)

    grant("science", 60)  # 49 hours in 13.25 days leave three more days
    grant("vision", 45)
    grant("speech", 5000)
    grant("speech", 104, date(2024, 4, 10))
    grant("law", 1)
    minutes = {"title": "GPU time", "unit": "GPU-minutes", "limit": 6000, "accumulates": True, "falls": True}
    script.quotas = [
        quota(name, project=name, used=used, **minutes) for name, used in (("vision", 5700), ("speech", 60))
    ]
    script.quotas += [
        quota("at once", project="vision", limit=4, used=4),
        quota("law", project="law", used=6000, **minutes),
    ]
    poll("quotas")

    assert body("alice").partition("Runs out: ")[2].splitlines() == [
        "The budget of vision from 2024-03-19 to 2024-12-31 is used up.",
        "  The quota of vision at cloud (GPU time) has only 5.0 GPU-hours left.",
        "  The budget of science from 2024-03-19 to 2024-12-31 has 11.0 GPU-hours left, "
        "which lasts until about Thu 4 Apr.",
        "  The budget of speech from 2024-03-19 to 2024-04-10 ends on Wed 10 Apr, and still has 100.0 GPU-hours.",
    ]


def test_it_names_once_what_runs_out_above_a_project(cloud, script, poll, person, body):
    make_lead(person("researcher", "bob"), "vision")
    Budget.objects.create(project="science", gpu_hours=1, period="dates", first_day="2024-03-01", last_day="2024-12-31")
    minutes = {"title": "GPU time", "limit": 60, "used": 60, "accumulates": True, "members": ("bob",)}
    script.quotas = [
        quota("science", project="science", **minutes),
        quota("carol", scope="user", project="science", **minutes | {"members": ("carol",)}),
    ]
    poll("quotas")

    assert [part.partition("Runs out: ")[2].splitlines() for part in body("bob").split("\n\n")] == [
        [
            "The budget of science from 2024-03-01 to 2024-12-31 is used up.",
            "  The quota of science at cloud (GPU time) is used up.",
        ],
        ["Nothing else that gpudeck can foresee, in the next 14 days."],
    ]


def test_a_limit_that_is_nearly_used_is_named_however_long_it_lasts(script, poll, body):
    script.quotas = [quota("vision", project="vision", limit=1000, used=950, accumulates=True)]
    poll("quotas")
    Quota.objects.update(trail=[[timezone.now().timestamp() - 86400, 949]])

    assert "which lasts until about Tue 21 May." in body("alice")


def test_it_says_when_a_provider_is_not_answering(body):
    assert "not answering" not in body("alice")
    Feed.objects.update(succeeded_at=F("succeeded_at") - timedelta(days=2))

    assert body("alice").endswith("cloud is not answering, so some of its jobs may be missing here.\n")


def test_the_preview_shows_any_past_week_and_only_admins_see_anothers(browse):
    alice, admin = browse("researcher", "alice"), browse("admin")

    assert "25 Mar to 31 Mar 2024" in words(alice.get("/digest/"))
    assert "GPU-hours 5.0." in words(alice.get("/digest/?week=2024-03-21"))
    assert "about a week that has ended" in alice.get("/digest/?week=2024-04-01").text
    assert "Give a day of the week" in alice.get("/digest/?week=soon").text
    assert alice.get("/digest/?person=bob").status_code == 403
    assert "Project science" in words(admin.get("/digest/?person=alice"))
    assert "There is no account named nobody." in admin.get("/digest/?person=nobody").text
    assert "No jobs ran in that week" in words(admin.get("/digest/"))
