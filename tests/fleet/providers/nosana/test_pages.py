import json
import logging

from django.apps import apps

from fleet.polling.engine import online_adapter
from jobs.models import Job
from tests.standins.nosana import DEFINITION, operation
from tests.support.web import dialog, press, words


def pk(name):
    return Job.objects.get(native_id=name).pk


def test_what_the_pages_show(nosana, poll, browse):
    nosana.deploy("nightly", strategy="SCHEDULED", schedule="0 3 * * *")
    nosana.post("oom", "whisper", started=100)
    nosana.end("oom", operation(137, oom=True))
    poll()
    client = browse("operator")
    expected = {
        "whisper": ["SIMPLE-EXTEND", "Replicas 2", "run 8000 https://whisper.example", "Job done listed", "Its jobs"],
        "nightly": ["Schedule 0 3 * * *"],
        "running": ["Part of whisper-batch", "RTX 4090", "0.15 USD", "$0.30 an hour", "CPU", "once the job has ended"],
        "oom": ["It ran out of memory", "Exit code 137", "run failed 137"],
    }
    for name, texts in expected.items():
        page = words(client.get(f"/jobs/{pk(name)}/"))
        assert [text for text in texts if text not in page] == [], page
    assert "78.5" in words(client.get("/quotas/"))


def test_every_action_through_its_dialog(nosana, poll, browse):
    client = browse("operator")

    def spend(name, verb, **typed):
        assert "Credits are used at about $0.30 an hour" in words(dialog(client, "job", pk(name), verb))
        return press(client, "job", pk(name), verb, **typed).state

    nosana.paid_posts_allowed = 1
    assert spend("done", "rerun") == "confirmed"
    assert spend("running", "extend", amount="1", unit="60") == "confirmed"
    assert spend("whisper", "set_limit", param_minutes="240") == "confirmed"
    assert press(client, "job", pk("running"), "stop").state == "confirmed"
    nosana.fault = lambda request: nosana.settle() if request.method == "GET" else None
    assert press(client, "job", pk("whisper"), "stop").state == "confirmed"
    assert spend("whisper", "rerun") == "confirmed"
    routes = [request.path.rpartition("/")[2] for request in nosana.writes]
    assert routes == ["list", "extend", "update-timeout", "stop", "stop", "start"]


def test_logs_by_operation_and_cut_after_masking(nosana, poll, browse):
    nosana.end("running", operation(1, "train", lines=["a", "b PLANTED-env-value\n"]), operation(0, "upload"))
    poll("jobs")
    client, address = browse("operator"), f"/jobs/{pk('running')}/log/"
    assert client.get(f"{address}?download").content.decode().strip() == "a\nb [hidden]"
    assert "step 1 token is [hidden] serving at [hidden]" in words(client.get(f"{address}?part=upload"))
    tail = online_adapter(nosana.provider, 5).read_log(
        Job.objects.get(native_id="running").as_report(), "../nonsense", 6
    )
    assert (tail.text, tail.cut, tail.part, tail.parts) == ("dden]\n", True, "train", ("train", "upload"))


def test_secrets_reach_no_table_log_or_page(nosana, poll, browse, api, work, caplog):
    caplog.set_level(logging.DEBUG)
    quoted = f"Invalid job: {json.dumps(DEFINITION)}"
    nosana.tell("whisper", "JOB_LIST_ERROR", quoted)
    nosana.post("pull", "whisper", started=100)
    nosana.end("pull", operation(1, error="Denied for PLANTED-registry-password and PLANTED-storage-key"))
    poll()
    assert api.job("pull")["reason"] == "Denied for [hidden] and [hidden]"
    nosana.balance["settledCredits"] = 100
    assert "out of credits" in work(api.ask("running", "extend", {"minutes": 5})).message
    client = browse("admin")
    routes = [f"/jobs/{job.pk}/{rest}" for job in Job.objects.all() for rest in ("", "log/")]
    pages = [client.get(route).content.decode() for route in routes]
    nosana.fault = lambda request: (422, {"message": quoted, "found": DEFINITION})
    poll()
    pages += [client.get(route).content.decode() for route in ("/providers/", "/actions/")]
    assert "Invalid job" in pages[-2]
    tables = [list(model.objects.values()) for model in apps.get_models()]
    assert "PLANTED-" not in f"{tables} {caplog.text} {pages}"
