"""What the calendar and a job's page say of a real Slurm's jobs and of maintenance that was made outside gpudeck."""

from datetime import datetime, timedelta

from tests.support.web import words


def test_jobs_and_daily_maintenance_are_where_slurm_has_them(each_lab, add_provider, poll, api, browse):
    window = ["StartTime=now+3hours", "Duration=30", "Nodes=gpu[02-03]", "Users=root", "Flags=MAINT,IGNORE_JOBS,DAILY"]
    each_lab.run("scontrol", "create", "reservation", "ReservationName=fans", *window)
    try:
        add_provider(each_lab.both)
        poll("jobs", "nodes")
    finally:
        each_lab.run("scontrol", "delete", "ReservationName=fans")
    reply = api.get("calendar")
    assert [[(job["name"], job["gpus"]) for job in item["jobs"]] for item in reply["items"]] == [
        [("ddp-two-nodes", 2), ("train-resnet", 2)],
        [("ddp-two-nodes", 2)],
        [("finetune-llm", 2)],
    ]
    rest = [(item["gpus_unlisted"], item["out_of_service"], len(item["reservation_ids"])) for item in reply["items"]]
    assert rest == [(0, False, 0), (0, True, 1), (0, False, 1)]
    start, end = (datetime.fromisoformat(reply["items"][1]["jobs"][0][name]) for name in ("started_at", "deadline"))
    assert (end - start, len(reply["reservations"][0]["occurrences"])) == (timedelta(hours=8), 7)
    get = browse("viewer").get
    assert get("/calendar/").text.count('class="job cut-short"') == 1
    wide, brief = (words(get(f"/jobs/{item['jobs'][0]['id']}/")) for item in reply["items"][1:])
    assert "Maintenance begins on gpu02 in" in wide and "Maintenance begins" not in brief
