import re
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from django.db import connection

from dashboard.accounts.models import User
from dashboard.projects import changes
from fleet import deletion
from fleet.actions.targets import Refusal
from fleet.models import AuditEntry, ProjectLead, ProjectSettings, Provider
from fleet.projects import project_tree
from jobs.usage.models import Budget
from tests.support.projects import list_project, make_lead, state_project
from tests.support.web import form_values, words


def done(api, route, **body):
    response = api.post(route, body)
    assert response.status_code in (200, 201), response.text
    return response.json()


def shifts(effect):
    return {shift["who"]: (shift["gains"], shift["loses"]) for shift in effect["shifts"]}


def stored():
    return [list(model.objects.values_list()) for model in (ProjectSettings, ProjectLead, AuditEntry)]


def test_a_department_gathers_projects_and_gives_its_leads_their_jobs(campus, admin, person):
    fay = person("researcher", "fay")
    done(admin, "projects", name="Faculty", cost_centre="F1", leads=["fay"], lead_groups=["deans"])
    before = stored()
    preview = done(admin, "projects/CS", parent="faculty", preview=True)
    namesake = "Vision (at some providers only to see)"
    gained = ([namesake, "cs", "speech", "vision"], [])
    assert shifts(preview) == {"fay": gained, "deans": gained}
    assert stored() == before and not fay.as_actor().reach
    assert done(admin, "projects/CS", parent="faculty") == preview | {"saved": True}
    assert len(fay.as_actor().reach) == 4
    assert admin.get("projects/speech")["cost_centre"] == "F1" and admin.get("projects/faculty")["gpu_hours"] == 40
    assert shifts(done(admin, "projects/vision", parent=None))["fay"] == ([], [namesake, "vision"])
    done(admin, "projects/vision", follow_providers=True)
    assert admin.get("projects/vision")["parent"] == "cs"
    assert shifts(done(admin, "project_settings/remove", name="faculty"))["fay"] == gained[::-1]
    assert project_tree().get("faculty") is None and project_tree().get("cs").follows_providers


def test_a_field_that_is_left_out_stays(campus, admin, person):
    person("viewer", "fay")
    settings = {"description": "d", "cost_centre": "c", "parent": "zoology", "leads": ["fay"], "lead_groups": ["a,b=c"]}
    done(admin, "projects/vision", **settings)
    done(admin, "projects/vision", description=None)
    assert admin.get("projects/vision")["settings"] == settings | {"description": "", "follow_providers": False}
    assert AuditEntry.objects.latest("pk").changes == [["description", "d", None]]
    done(admin, "projects/vision", leads=None, lead_groups=None)
    assert admin.get("projects/vision")["leads"] == ["carol", "dana"]


def test_separating_undoes_a_join(campus, admin, person):
    make_lead(person("researcher", "fay"), "speech")
    make_lead(person("researcher", "zed"), "zoology")
    list_project(Provider.objects.get(name="hpc"), "accents", parent="speech")
    Budget.objects.create(project="Speech", gpu_hours=100)
    before = admin.items("projects")
    effect = done(admin, "project_settings/join", name="speech", into="zoology")
    assert shifts(effect) == {"fay": ([], ["accents", "speech"]), "zed": (["accents", "speech"], [])}
    notes = " ".join(effect["notes"])
    assert "rest until it is separated" in notes and "then count all of zoology" in notes
    assert "accents will be below zoology" in notes
    assert "zoology will be below cs" in notes
    joined = admin.get("projects/speech")
    assert (joined["name"], joined["joined"], joined["gpu_hours"]) == ("zoology", ["speech"], 22)
    assert joined["allocations"][0]["used"] == 22
    assert {name for _, name in person("researcher", "dana").as_actor().reach} == {"cs", "vision", "speech", "accents"}
    done(admin, "project_settings/join", name="zoology", into="vision")
    assert admin.get("projects/speech")["joined"] == ["speech", "zoology"]
    for name in ("zoology", "speech"):
        done(admin, "project_settings/separate", name=name)
    assert admin.items("projects") == before


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("projects", {"name": "VISION"}, 409, "The project vision has this name"),
        ("projects", {"name": "Old"}, 409, "The project zoology has this name"),
        ("projects", {"name": " "}, 422, "name: This field is required"),
        ("projects", {"name": "a/../b"}, 422, "cannot open a page"),
        ("projects", {"name": "a\nb"}, 422, "cannot be shown"),
        ("projects", {"name": "x" * 256}, 422, "255"),
        ("projects/cs", {"parent": "cs"}, 422, "its own parent"),
        ("projects/cs", {"parent": "deep"}, 422, "below itself"),
        ("projects/cs", {"parent": "missing"}, 422, "no project named"),
        ("projects/cs", {"parent": "zoology", "follow_providers": True}, 422, "either"),
        ("projects/cs", {"leads": ["Admin"]}, 422, "No active account has the user name 'Admin'"),
        ("projects/cs", {"leads": ["left"]}, 422, "No active account"),
        ("projects/cs", {"leads": ["a\x00"]}, 422, "No active account"),
        ("projects/cs", {"lead_groups": ["*"]}, 422, "Not everyone"),
        ("projects/cs", {"cost_centre": "a\x00"}, 422, "cost_centre"),
        ("projects/missing", {}, 404, "no project named"),
        ("project_settings/join", {"name": "cs", "into": "deep"}, 422, "below itself"),
        ("project_settings/join", {"name": "old", "into": "zoology"}, 409, "one project already"),
        ("project_settings/separate", {"name": "zoology"}, 409, "not joined"),
        ("project_settings/remove", {"name": "old"}, 409, "Separate it first"),
        ("project_settings/remove", {"name": "cs"}, 409, "comes from a provider"),
    ],
)
def test_a_bad_change_is_refused_and_changes_nothing(route, body, status, cause, campus, admin):
    state_project("old", joined_to="zoology")
    list_project(Provider.objects.get(name="hpc"), "deep", parent="vision")
    User.objects.create(username="left", is_active=False)
    before, response = stored(), admin.post(route, body)
    assert (response.status_code, stored()) == (status, before) and cause in response.text


def test_the_form_asks_before_it_gives_rights(campus, browse, person):
    client, path, fay = browse("admin"), "/project-settings/?project=speech", person("researcher", "fay")
    assert client.post(path, form_values(client.get(path)) | {"cost_centre": "7"}).url == "/projects/speech/"
    review = client.post(path, form_values(client.get(path)) | {"new_leads": "fay"})
    assert "fay will lead speech, and so may see and stop the jobs there" in words(review)
    state_project("zoology", parent="speech")
    again = client.post(path, form_values(review))
    assert "Something has changed since you looked" in words(again) and "speech, zoology" in words(again)
    assert not fay.as_actor().reach
    assert client.post(path, form_values(again)).status_code == 302 and len(fay.as_actor().reach) == 2


def test_a_form_keeps_what_another_admin_changed(campus, browse, admin, person):
    done(admin, "projects/speech", leads=[person("viewer", "gone").username])
    client, path = browse("admin"), "/project-settings/?project=speech"
    opened = form_values(client.get(path))
    done(admin, "projects/speech", cost_centre="theirs", leads=[person("viewer", "fay").username])
    assert "changed to “theirs”" in words(client.post(path, opened | {"cost_centre": "mine"}))
    assert client.post(path, opened | {"description": "mine"}).status_code == 302
    found = admin.get("projects/speech")["settings"]
    assert (found["description"], found["cost_centre"], found["leads"]) == ("mine", "theirs", ["fay"])


def test_joining_on_the_page_is_confirmed_first(campus, browse):
    client, path = browse("admin"), "/project-settings/join/?project=vision"
    assert "There is no project named “typo”" in words(client.post(path, {"name": "typo"}))
    review = client.post(path, {"name": "speech"})
    assert "Nobody gains or loses a right" in words(review) and not ProjectSettings.objects.exists()
    assert client.post(path, form_values(review)).url == "/projects/vision/"
    assert project_tree().get("speech").name == "vision"


def test_the_picker_offers_a_few_active_accounts(browse):
    User.objects.bulk_create(
        User(username=f"u{number:03}", last_name="Lee", is_active=number > 0) for number in range(99)
    )
    offered = re.findall(r'value="(.*?)"', browse("admin").get("/project-settings/accounts/?new_leads=fay, lee").text)
    assert offered == [f"fay, u{number:03}" for number in range(1, 13)]


def test_providers_that_disagree_are_shown(campus, browse, admin):
    kube = Provider.objects.get(name="kube")
    list_project(kube, "tenant")
    list_project(kube, "Vision", parent="tenant")
    for path in ("/projects/Vision/", "/project-settings/?project=vision"):
        text = words(browse("admin").get(path))
        assert "kube puts it below tenant, and hpc puts it below cs. It has none until an admin chooses." in text
    assert admin.get("projects/vision")["rival_parents"] == {"cs": ["hpc"], "tenant": ["kube"]}


def test_what_admins_said_outlasts_a_provider(campus, admin, browse, person):
    done(admin, "project_settings/join", name="speech", into="zoology")
    done(admin, "projects/vision", parent="cs", leads=[person("viewer", "fay").username])
    deletion.delete_provider(Provider.objects.get(name="hpc"))
    found = [(it["name"], it["parent"], it["leads"], it["gpu_hours"]) for it in admin.items("projects")]
    assert found == [("vision", None, ["fay"], 4), ("zoology", None, [], 0)]
    for path in ("/projects/zoology/", "/project-settings/?project=vision"):
        assert browse("admin").get(path).status_code == 200


@pytest.mark.scaled
@pytest.mark.django_db(transaction=True)
def test_two_changes_at_once_make_no_circle():
    barrier = Barrier(2)
    for name in "ab":
        state_project(name)

    def place(name, parent):
        barrier.wait()
        try:
            return changes.edit(name, lambda settings: settings._replace(parent=parent), lambda effect: True).saved
        except Refusal:
            return False
        finally:
            connection.close()

    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(place, "ab", "ba")) == [False, True]
    assert ProjectSettings.objects.filter(parent=None).count() == 1
