"""What a lead sees and may do, under privacy. `routes/test_leads.py` tries every route."""

import pytest
from django.db import connection
from django.utils import timezone
from msgspec.structs import replace

from dashboard.alerts.models import Alert, ExtensionRequest
from dashboard.projects.access import Access
from dashboard.projects.figures import loads_for
from fleet.models import Action, ChangeCounter, Identity, Provider
from fleet.permissions import Leadership
from fleet.projects import project_tree
from fleet.providers.base import Ability
from fleet.providers.reports import JobState, LogTail, WaitCause, Waiting
from jobs.filters import filter_jobs
from jobs.live_sizes import live_sizes
from jobs.models import Job, Sweep
from jobs.permissions import visible_jobs
from tests.support.projects import WAYS, list_project, make_lead, remove_lead, state_project
from tests.support.reruns import array_with_a_bad_node, refusal, rerun_failed
from tests.support.scripted import batch, quota, server
from tests.support.sweeps import task
from tests.support.web import words

pytestmark = pytest.mark.both_databases

VERBS = ("stop", "stop_array", "extend", "rerun", "hold", "unhold")


@pytest.fixture(autouse=True)
def private(settings):
    settings.PRIVATE_JOBS = True


@pytest.fixture
def cloud(script, poll):
    """alice works in vision and bob in audio, both under school."""
    script.jobs = [batch("seen", project="vision", time_limit=60), batch("unseen", owner="bob", project="audio")]
    script.abilities = dict.fromkeys(VERBS, Ability())
    poll()
    provider = Provider.objects.get()
    for name in ("vision", "audio"):
        list_project(provider, name, parent="school")
    list_project(provider, "school")
    return provider


@pytest.fixture
def lena(cloud, person):
    return make_lead(person("researcher", "lena"), "vision", cloud)


@pytest.fixture
def hers(lena, api_of):
    return api_of("researcher", "lena")


def listed(api, query=""):
    return {job["native_id"] for job in api.items(f"jobs?{query}")}


def id_of(native_id):
    return Job.objects.get(native_id=native_id).pk


def move(script, poll, project):
    script.jobs[0] = replace(script.jobs[0], project=project)
    poll("jobs")


@pytest.mark.parametrize("way", WAYS)
def test_a_lead_reaches_down_the_tree_and_never_up(way, cloud, script, poll, person, api_of):
    script.jobs += [batch("below", project="faces"), batch("above", project="school"), batch("in none")]
    poll("jobs")
    list_project(cloud, "faces", parent="vision")
    actor = make_lead(person("researcher", "lena"), "vision", cloud, way).as_actor()
    api = api_of("researcher", "lena")
    assert (listed(api), listed(api, "mine=true")) == ({"seen", "below"}, set())
    assert [project.name for project in actor.led_projects] == ["vision"]
    found = {project.name: actor.leadership(project) for project in project_tree().projects}
    assert {name: how for name, how in found.items() if how} == dict.fromkeys(("vision", "faces"), Leadership.WHOLE)


def test_a_coordinator_has_no_rights_in_a_like_named_project_elsewhere(cloud, add_script, poll, person, api_of):
    add_script("other").jobs = [batch("namesake", project="Vision")]
    poll("jobs")
    lead = make_lead(person("researcher", "lena"), "vision", cloud, "coordinator")
    assert listed(api_of("researcher", "lena")) == {"seen"}
    assert lead.as_actor().leadership(project_tree().get("vision")) is Leadership.PART
    make_lead(lead, "vision")
    assert listed(api_of("researcher", "lena")) == {"seen", "namesake"}


def test_a_coordinator_is_whoever_has_that_name_at_the_provider(cloud, person, api_of):
    make_lead(person("researcher", "lena"), "vision", cloud, "coordinator")
    Identity.objects.create(provider=cloud, username="lena", user=person("researcher", "magdalena"))
    ChangeCounter.bump("providers")
    assert (listed(api_of("researcher", "lena")), listed(api_of("researcher", "magdalena"))) == (set(), {"seen"})


def test_a_named_lead_sees_the_first_job_of_a_project_while_it_waits(cloud, script, poll, person, api_of):
    make_lead(person("researcher", "lena"), "new")
    script.jobs.append(batch("first", "queued", project="New"))
    poll("jobs")
    assert listed(api_of("researcher", "lena")) == {"first"}


def test_the_filters_follow_joined_names_and_a_persons_links(cloud, add_script, poll, api, person, browse):
    add_script("other").jobs = [batch("joined", owner="a.smith", project="cv-lab")]
    poll("jobs")
    state_project("cv-lab", joined_to="vision")
    Identity.objects.create(
        provider=Provider.objects.get(name="other"), username="a.smith", user=person("researcher", "alice")
    )
    ChangeCounter.bump("providers")
    assert listed(api, "project=VISION") == listed(api, "person=alice") == {"seen", "joined"}
    assert listed(api, "project=school") == {"seen", "unseen", "joined"}
    assert listed(api, "project=nowhere") == listed(api, "person=nobody") == set()
    page = browse("operator").get("/jobs/?person=alice")
    assert "joined" in words(page) and "unseen" not in words(page) and "school" in page.context["projects"]


def test_a_lead_has_the_owners_limits(hers, api_of, script, poll):
    assert api_of("researcher", "alice").ask("seen", "extend", {"minutes": 200}).status_code == 202
    assert "only 40 min more" in refusal(hers.ask("seen", "extend", {"minutes": 41}), 403)
    assert "Only operators" in refusal(hers.ask("seen", "extend", {"minutes": 5, "override": True}), 403)
    script.abilities["rerun"] = Ability(spends=True)
    assert "spends money" in refusal(hers.ask("seen", "rerun"), 403)
    script.jobs.append(batch("held", "queued", project="vision", waiting=Waiting(cause=WaitCause.HELD)))
    poll("jobs")
    assert "Only an operator can lift" in refusal(hers.ask("held", "unhold"), 403)
    assert hers.ask("seen", "extend", {"minutes": 40}).status_code == 202
    assert not Action.objects.filter(privileged=True)


def test_a_refusal_names_leads_where_the_job_has_a_project(hers, script, poll, settings):
    settings.PRIVATE_JOBS = False
    script.jobs.append(batch("in none"))
    poll("jobs")
    assert "or a lead of its project" in refusal(hers.ask("unseen", "stop"), 403)
    assert "lead" not in refusal(hers.ask("in none", "stop"), 403)


def test_the_owner_reads_who_stopped_their_job_and_why(hers, work, script, poll, browse):
    assert work(hers.ask("seen", "stop", {"reason": "Deadline tonight"})).state == "confirmed"
    script.jobs[0] = replace(script.jobs[0], state=JobState.STOPPED, ended_at=timezone.now())
    poll("jobs")
    alice = browse("researcher", "alice")
    notice = words(alice.get(f"/jobs/{id_of('seen')}/")).partition("lena stopped it")[2]
    assert "“Deadline tonight”" in notice[:80]
    assert "Deadline tonight" in words(alice.get("/actions/"))


@pytest.mark.parametrize("change", ["removed", "demoted", "moved unseen"])
def test_rights_are_checked_again_before_an_action_is_sent(change, hers, lena, work, script):
    asked = hers.ask("seen", "stop")
    if change == "removed":
        remove_lead(lena)
    elif change == "demoted":
        lena.role = "viewer"
        lena.save()
    else:  # no poll has shown it yet
        script.jobs[0] = replace(script.jobs[0], project="audio")
    action = work(asked)
    assert (action.state, action.message) == ("failed", "lena may no longer act on it. Nothing was sent.")
    assert script.calls == []


def test_a_removed_leads_rerun_of_a_sweep_is_not_sent(provider, slurm, poll, person, api_of, work):
    slurm.jobs += array_with_a_bad_node(2, 2)
    poll("jobs")
    lead = make_lead(person("researcher", "lena"), "vision", provider)
    asked = rerun_failed(api_of("researcher", "lena"))
    remove_lead(lead)
    action = work(asked)
    assert (action.state, action.sent_at) == ("failed", None) and "may no longer act" in action.message


def test_a_job_that_moves_takes_its_history_out_of_reach(hers, api, script, poll):
    api.ask("seen", "extend", {"minutes": 5})
    now = timezone.now()
    Alert.objects.create(kind="idle", severity="warning", job_id=id_of("seen"), seen_at=now, raised_at=now)
    ExtensionRequest.objects.create(job_id=id_of("seen"), minutes=5)
    lists = ("jobs", "actions", "alerts", "extension_requests")
    assert [len(hers.items(name)) for name in lists] == [1] * 4
    move(script, poll, "audio")
    assert [len(hers.items(name)) for name in lists] == [0] * 4
    assert hers.client.get(f"/api/v1/jobs/{id_of('seen')}").status_code == 404


def test_an_array_that_is_split_between_projects_is_stopped_whole_only_by_who_leads_both(hers, lena, script, poll):
    script.jobs = [task(0, "running"), task(1, "running"), task(2, "running", project="audio")]
    poll("jobs")
    [sweep] = hers.items("sweeps")
    assert (sweep["project"], sweep["tasks"]) == ("vision", 2)
    job = hers.job(7_000_000)
    assert "stop" in job["actions"] and "do not lead" in job["blocked_actions"]["stop_array"]
    assert "do not lead" in refusal(hers.ask(7_000_000, "stop_array"), 403)
    make_lead(lena, "audio")
    assert hers.ask(7_000_000, "stop_array").status_code == 202


def test_no_part_of_a_job_is_a_leads_while_another_part_is_not(hers, api_of, script, poll):
    script.jobs = [batch("500", label="500+0", project="vision"), batch("501", label="500+1", project="audio")]
    script.jobs += [batch("600", label="600+0", project="vision"), batch("601", label="600+1", project="vision")]
    poll("jobs")
    assert "do not lead" in refusal(hers.ask("500", "stop"), 403)
    assert hers.ask("600", "stop").status_code == api_of("researcher", "alice").ask("500", "stop").status_code == 202


@pytest.fixture
def hub(cloud, add_script, script, poll):
    """A server of the group course runs as the job `seen` of vision."""
    hub = add_script("hub")
    hub.jobs = [server("notebook", "running", project="course", runs_as=("seen",))]
    hub.jobs[0] = replace(hub.jobs[0], submitted_at=script.jobs[0].submitted_at)
    hub.abilities = {"stop": Ability()}
    poll("jobs")
    assert Job.objects.get(native_id="seen").front_id == id_of("notebook")
    return Provider.objects.get(name="hub")


def test_a_server_and_the_job_that_it_runs_as_each_have_their_own_leads(hub, hers, lena, person, api_of, browse):
    assert listed(hers) == listed(hers, "project=vision") == {"seen"}
    assert "notebook" not in words(browse("researcher", "lena").get(f"/jobs/{id_of('seen')}/"))
    assert hers.post(f"jobs/{id_of('notebook')}/stop").status_code == 404
    make_lead(person("researcher", "tom"), "course", hub)
    his = api_of("researcher", "tom")
    assert listed(his) == {"notebook"} and his.get(f"jobs/{id_of('seen')}")["actions"] == []
    make_lead(lena, "course", hub)
    assert listed(hers) == {"notebook"}


def test_the_job_that_a_server_runs_as_is_load_of_the_servers_project(hub, cloud, person):
    make_lead(tom := person("researcher", "tom"), "course", hub)
    [alike] = live_sizes(visible_jobs(tom.as_actor()))
    assert (alike.place, alike.servers_place, alike.rows) == ((cloud.pk, "vision"), (hub.pk, "course"), 1)
    assert [project.name for project in loads_for(Access(tom.as_actor()))] == ["course"]


def open_logs(provider):
    Provider.objects.filter(pk=provider.pk).update(settings=provider.settings | {"leads_may_read_logs": True})


def test_logs_are_a_leads_only_where_an_admin_says_so(hers, cloud, script, settings):
    settings.PRIVATE_JOBS, script.log = False, LogTail(text="secret")
    seen, unseen = (f"/api/v1/jobs/{id_of(name)}/log" for name in ("seen", "unseen"))
    assert "An admin can let leads read logs" in refusal(hers.client.get(seen), 403)
    open_logs(cloud)
    assert "secret" in hers.client.get(seen).text and hers.client.get(unseen).status_code == 403
    assert hers.post(f"jobs/{id_of('seen')}/metrics", {"step": 1}).status_code == 403


def test_a_servers_log_needs_the_consent_of_the_provider_that_has_it(hub, cloud, script, person, api_of):
    script.log = LogTail(text="secret")
    make_lead(person("researcher", "tom"), "course", hub)
    his, log = api_of("researcher", "tom").client, f"/api/v1/jobs/{id_of('notebook')}/log"
    open_logs(hub)
    assert his.get(log).status_code == 403
    open_logs(cloud)
    assert "secret" in his.get(log).text


def test_a_lead_sees_the_quotas_of_their_projects(hers, script, poll, browse):
    script.quotas = [quota(name, project=name) for name in ("vision", "audio", "school")]
    script.quotas.append(quota("alice everywhere", members=("alice",)))
    poll()
    assert [item["key"] for item in hers.items("quotas")] == ["vision"] and hers.items("quotas?mine=true") == []
    assert 'href="/projects/vision/"' in browse("researcher", "lena").get("/quotas/").text


def test_a_leads_request_for_time_does_not_keep_the_owner_from_asking(hers, api_of):
    alice, asked = api_of("researcher", "alice"), {"minutes": 600, "reason": "paper"}
    assert hers.ask("seen", "request_extension", asked).status_code == 201
    [waiting] = alice.items("extension_requests")
    assert alice.post(f"extension_requests/{waiting['id']}/withdraw").status_code == 200
    assert alice.ask("seen", "request_extension", asked).status_code == 201


def test_the_alerts_page_points_to_those_of_their_projects(lena, browse):
    now = timezone.now()
    for name in ("seen", "unseen"):
        about = {"key": name, "title": f"Job {name} idles", "job_id": id_of(name), "provider": Provider.objects.get()}
        Alert.objects.create(kind="idle", severity="warning", seen_at=now, raised_at=now, **about)
    ChangeCounter.bump("alerts")
    for address in ("/alerts/", "/alerts/?state=open"):
        text = words(browse("researcher", "lena").get(address))
        assert "Job seen idles" in text and "unseen" not in text


@pytest.mark.usefixtures("cached_pages")
def test_cached_pages_follow_who_leads_what_at_once(cloud, script, poll, person, browse, settings):
    def refreshed(client, address):
        return client.get(address, headers={"HX-Request": "true"})

    def may_stop(client):
        return "Only its owner" not in refreshed(client, f"/jobs/{id_of('seen')}/").text

    settings.PRIVATE_JOBS = False
    lena, other = browse("researcher", "lena"), browse("researcher", "other")
    assert not may_stop(other) and not may_stop(lena)
    make_lead(person("researcher", "lena"), "vision", cloud)
    assert [may_stop(client) for client in (other, lena, other)] == [False, True, False]
    move(script, poll, "audio")
    assert not may_stop(lena)

    settings.PRIVATE_JOBS = True
    assert "seen" not in words(refreshed(lena, "/jobs/"))
    move(script, poll, "vision")
    assert "seen" in words(refreshed(lena, "/jobs/"))
    remove_lead(person("researcher", "lena"))
    assert "seen" not in words(refreshed(lena, "/jobs/"))
    assert refreshed(lena, f"/jobs/{id_of('seen')}/").status_code == 404


def test_the_overview_leads_to_their_projects(lena, cloud, script, poll, browse):
    script.jobs += [batch("below", project="faces", gpus=4), batch("later", "queued", project="vision", tasks=3)]
    poll("jobs")
    list_project(cloud, "faces", parent="vision")
    page = browse("researcher", "lena").get("/")
    assert "vision 5 GPUs 2 running, 3 waiting · with the projects below it" in words(page)
    assert 'href="/projects/vision/"' in page.text and "audio" not in page.text
    assert "Projects that I lead" not in words(browse("researcher", "alice").get("/"))
    assert 'href="/projects/vision/"' in browse("researcher", "alice").get(f"/jobs/{id_of('seen')}/").text


def test_a_sweep_in_their_project_is_one_row_of_their_list(lena, script, poll, browse):
    script.jobs = [task(0, "running"), task(1, "running"), task(0, "running", array=8, project="audio")]
    poll("jobs")
    ours, theirs = (f"/sweeps/{Sweep.objects.get(key=key).pk}/" for key in "78")
    for address in ("/jobs/", "/jobs/?project=school", "/jobs/?state=all&q=search"):
        page = browse("researcher", "lena").get(address).text
        assert ours in page and theirs not in page


@pytest.mark.parametrize("wide", [0, 10])
def test_many_jobs_change_how_they_are_found_and_not_which(wide, lena, hers, api, monkeypatch):
    monkeypatch.setattr("jobs.filters.WIDE", wide)
    assert listed(hers) == listed(hers, "project=school") == listed(api, "project=vision") == {"seen"}
    if connection.vendor == "sqlite":
        by_project = "(project=?)" in filter_jobs(lena.as_actor()).explain()
        assert by_project == bool(wide)


@pytest.mark.parametrize("way", ["named", "group"])
def test_a_new_account_gives_no_say_over_its_namesake_elsewhere(way, cloud, add_script, poll, person, api_of):
    other = add_script("other", leads_may_read_logs=True)
    other.jobs = [batch("namesake", owner="bob", project="ops"), batch("below it", owner="bob", project="tools")]
    other.abilities = dict.fromkeys(VERBS, Ability())
    poll("jobs")
    state_project("tools", parent="ops")
    make_lead(person("researcher", "lena"), "vision", cloud, way)
    list_project(cloud, "ops", parent="vision")
    api = api_of("researcher", "lena")

    for name in ("namesake", "below it"):
        refused = api.ask(name, "stop")
        assert refused.status_code == 403 and "an admin can confirm that" in refused.json()["detail"]
        assert api.client.get(f"/api/v1/jobs/{id_of(name)}/log").status_code == 403

    shifts = api_of("admin").post("projects/ops", {"parent": "vision"}).json()["shifts"]
    assert shifts[0]["gains"] == ["ops", "tools"]
    assert [api.ask(name, "stop").status_code for name in ("namesake", "below it")] == [202, 202]
