"""A coordinator of a real Slurm account, as its lead in gpudeck."""

from fleet.models import Action
from jobs.models import Job


def test_a_coordinator_stops_a_members_job_and_not_another_accounts(lab, add_provider, poll, api_of, finish, settings):
    settings.PRIVATE_JOBS = True
    members, others, later = (lab.submit("--hold", user=user, until="PENDING") for user in ("alice", "bob", "alice"))
    lab.run("sacctmgr", "-i", "add", "coordinator", "account=vision", "names=carol")
    try:
        add_provider(lab.both | {"same_usernames": True})
        poll("jobs", "projects")
        carol, bobs = api_of("researcher", "carol"), Job.objects.get(native_id=others).pk
        assert {job["project"] for job in carol.items("jobs")} == {"vision"}
        assert finish(carol.ask(members, "stop")).state == "confirmed"
        assert lab.show(members)["JobState"] == "CANCELLED"

        assert carol.post(f"jobs/{bobs}/stop").status_code == 404
        settings.PRIVATE_JOBS = False
        assert carol.post(f"jobs/{bobs}/stop").status_code == 403

        asked = carol.ask(later, "stop")
    finally:
        lab.run("sacctmgr", "-i", "remove", "coordinator", "account=vision", "names=carol")
    poll("projects")
    assert "carol may no longer act" in finish(asked).message
    assert [lab.show(job)["JobState"] for job in (others, later)] == ["PENDING"] * 2 and Action.objects.count() == 2
