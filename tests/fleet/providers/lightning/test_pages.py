import logging

from django.apps import apps

from tests.standins.lightning import ago
from tests.support.web import dialog, press, words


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
