"""The adapter as a whole: the connection test, balances, incidents, pages, secrets and incomplete replies."""

import logging
import re

import pytest
from django.apps import apps

from fleet import config
from tests.fleet.providers.lightning.helpers import node_states, refuse
from tests.standins.lightning import KEY, ago, error
from tests.support.stored import everything
from tests.support.web import dialog, press, words

EMPTY = (200, {})


def test_the_connection_test_names_the_cause(cloud):
    def findings(**changed):
        found = config.test_connection(cloud.provider.adapter_class, cloud.settings(**changed))
        return [(finding.level, finding.text) for finding in found]

    assert findings(user_id=None)[0] == ("ok", "Signed in as alice.")
    assert "Check user_id and token" in findings(user_id="usr_02")[0][1]
    refuse(cloud, "/v1/k8s-clusters", 403)
    assert [level for level, _ in findings()] == ["ok", "ok", "warning", "ok"]
    cloud.fault = lambda request: error(401, f"bad key {KEY}")
    assert KEY not in findings()[0][1]


@pytest.mark.parametrize("status", [403, 404])
def test_optional_routes_that_do_not_answer(cloud, poll, api, status):
    optional = ("k8s-clusters", "incidents", "system-metrics", "billing")
    cloud.projects = {key: project | {"balance": None} for key, project in cloud.projects.items()}
    cloud.fault = lambda request: error(status, "no") if any(word in request.path for word in optional) else None
    poll("jobs")
    poll()
    assert [feed.name for feed in cloud.provider.feeds.all() if feed.status != "not offered"] == ["jobs", "projects"]
    assert not api.items("providers")[0]["stale"]


def test_nodes_and_incidents_go_when_their_routes_do(cloud, poll, api):
    def incidents():
        cloud.provider.refresh_from_db()
        return [(each.title, each.critical) for each in cloud.provider.offline_adapter().incidents()]

    poll()
    assert incidents() == [("Slow storage", True)]
    cloud.incidents = None
    del cloud.clusters["cl-1"]
    poll()
    assert (incidents(), node_states(api), api.items("providers")[0]["stale"]) == ([], {}, False)


def test_a_balance_has_no_currency_and_no_limit(cloud, poll, api):
    cloud.fault = lambda request: error(403, "no") if "prj_01/billing" in request.path else None
    poll("quotas")
    shown = [(each["subject"], each["remaining"], each["unit"], each["limit"]) for each in api.items("quotas")]
    assert sorted(shown) == [("speech", 0, None, None), ("vision", 212.4, None, None)]


def test_everything_shows_and_works_on_the_pages(cloud, poll, api, browse):
    cloud.jobs["job_train"]["timings"] = {"image_pull": {"start": ago(minutes=152), "end": ago(minutes=149.9)}}
    poll("jobs")
    poll()
    operator = browse("operator")
    train, big, done = (api.job(job_id)["id"] for job_id in ("job_train", "mmt_big", "job_done"))
    expected = {
        f"/jobs/{train}/": ["Training", "pytorch/pytorch", "can be interrupted", "1.84", "image_pull 2 min", "88%"],
        f"/jobs/{big}/": ["big-1 running 5.00 USD", "cannot create multi-machine jobs", "no time limit to extend"],
        f"/jobs/{train}/log/": ["epoch 2 loss 0.91"],
        f"/nodes/{api.node('gpu-node-1')['id']}/": ["1 of 4", "us-east-1", "97%"],
        "/quotas/": ["Credit balance", "212.4"],
        "/providers/": ["Slow storage"],
        "/": ["Slow storage"],
    }
    for path, phrases in expected.items():
        page = words(operator.get(path))
        assert [phrase for phrase in phrases if phrase not in page] == [], page
    assert "about 1.50 USD an hour" in words(dialog(operator, "job", done, "rerun"))
    assert "both are charged" in words(dialog(operator, "job", train, "rerun"))
    for pk, verb in ((done, "rerun"), (train, "stop"), (big, "stop")):
        assert press(operator, "job", pk, verb).state == "confirmed"


def test_secrets_reach_no_table_log_or_page(cloud, poll, api, work, browse, caplog):
    caplog.set_level(logging.DEBUG)
    for job in (*cloud.jobs.values(), *cloud.multi.values()):
        job["message"] = job["serverError"] = "cannot use PLANTED-hf-token"
    cloud.add("job_broken", "running", spec={"env": "PLANTED-in-the-wrong-shape"})
    poll("jobs")
    poll()
    assert work(api.ask("job_done", "rerun")).state == "confirmed"
    refused = work(api.ask("job_wait", "rerun"))
    assert (refused.state, "insufficient balance" in refused.message) == ("failed", True)
    assert api.job("mmt_big")["reason"] == "cannot use [hidden]"

    operator = browse("admin")
    paths = ["/", "/jobs/", "/actions/", "/providers/"]
    paths += [f"/jobs/{job['id']}/{rest}" for job in api.items("jobs") for rest in ("", "log/")]
    pages = [words(operator.get(path)) for path in paths]
    tables = [list(model._base_manager.values()) for model in apps.get_models()]
    assert "PLANTED" not in str([pages, tables, caplog.text])


@pytest.mark.parametrize(
    ("route", "reply"),
    [
        ("/memberships$", EMPTY),
        ("/(jobs|all|clusters)$", EMPTY),
        ("/(jobs|all|nodes)$", (200, {"code": 14, "message": "upstream unavailable"})),
        ("/nodes$", (200, {"nodes": None})),
        ("/(prj_02/|jobs/all)", error(404, "Not Found")),
        ("/(clusters$|cl-1/)", error(403, "no")),
    ],
)
def test_nothing_is_taken_for_gone(cloud, poll, route, reply):
    cloud.projects["prj_02"]["balance"] = 5
    poll("jobs", "nodes", "quotas")
    before = everything()
    cloud.projects["prj_02"]["balance"] = None
    cloud.fault = lambda request: re.search(route, request.path) and reply
    poll("jobs", "nodes", "quotas")
    assert everything() == before


def test_the_nodes_of_a_cluster_that_refuses_are_unknown(cloud, poll, api):
    cloud.clusters["cl-2"] = [cloud.node("other")]
    cloud.node_use["other"] = cloud.node_sample()
    cloud.allocated = {"cl-1": 0, "cl-2": 0}
    poll("nodes")
    cloud.fault = lambda request: "/cl-2/" in request.path and error(404, "Not Found")
    poll("nodes")
    assert [(api.node(name)["state"], api.node(name)["gpus_free"]) for name in ("gpu-node-1", "other")] == [
        ("idle", 2),
        ("unknown", None),
    ]
    assert "Cluster cl-2 cannot be listed" in cloud.feed("nodes").notices[0]
