"""Every route of the table as a lead: of the project that its jobs are in, and of the one beside it."""

import re
from collections import Counter

import pytest

from tests.dashboard.routes.table import OWNER, ROUTES
from tests.dashboard.routes.trying import answers, got_through
from tests.support.projects import WAYS, list_project, make_lead, remove_lead

# What names the others' people, projects and jobs, and what acts on a job.
TRACES = re.compile(r"alice|someone|vision|audio|train-\d|/(?:jobs|sweeps)/\d+|/act/\w+|\"actions\": \[\"")
ABOUT_ITS_JOBS = re.compile(r"{(job|sweep|task|job_alert|request|action)}|native_id=1| job$")
ONLY_FOR_THE_OWNER = re.compile(r"^GET \S*/(log|cause)/?$|^POST \S*/metrics")


@pytest.fixture
def lena(prepared, provider, person):
    list_project(provider, "school")
    for name in ("vision", "robots"):
        list_project(provider, name, parent="school")
    provider.quotas.filter(key="own").update(project="vision")
    return person("researcher", "lena")


def outcomes(user, prepared):
    def judge(response):
        return response.status_code, Counter(TRACES.findall(response.getvalue().decode(errors="replace")))

    return answers(user, *prepared, judge)


def passed(user, prepared):
    def judge(response):
        if response.status_code == 422 and "/act/" in response.request["PATH_INFO"]:
            return response.context["possible"]  # a dialog leaves out the targets that they cannot see
        return got_through(response)

    return {line for line, through in answers(user, *prepared, judge).items() if through}


@pytest.mark.parametrize("private", [False, True])
def test_a_lead_of_another_project_gets_what_any_researcher_gets(private, lena, prepared, provider, settings):
    settings.PRIVATE_JOBS = private
    usual = outcomes(lena, prepared)
    for way in WAYS:
        make_lead(lena, "robots", provider, way)
        assert lena.as_actor().reach == {(provider.pk, "robots")}
        found = outcomes(lena, prepared)
        assert {line: (usual[line], found[line]) for line in ROUTES if found[line] != usual[line]} == {}, way
        remove_lead(lena)


@pytest.mark.parametrize(("way", "private"), [*((way, True) for way in WAYS), ("named", False)])
def test_a_lead_does_with_its_jobs_what_their_owner_does_and_no_more(way, private, lena, prepared, provider, settings):
    settings.PRIVATE_JOBS = private
    found = passed(make_lead(lena, "school", provider, way), prepared)
    assert {line for line in found if ROUTES[line] > OWNER} == set()
    owners = {line for line, least in ROUTES.items() if least <= OWNER and ABOUT_ITS_JOBS.search(line)}
    assert owners - found == set(filter(ONLY_FOR_THE_OWNER.search, owners))


def test_a_viewer_who_leads_sees_its_jobs_and_changes_nothing(lena, prepared, provider, person, settings):
    settings.PRIVATE_JOBS = True
    found = passed(make_lead(person("viewer", "vera"), "vision", provider), prepared)
    assert {line for line in found if ROUTES[line] >= OWNER and not line.startswith("GET")} == set()
    about_its_jobs = {line for line in ROUTES if ABOUT_ITS_JOBS.search(line)}
    assert found & about_its_jobs == {line for line in about_its_jobs if ROUTES[line] < OWNER}
