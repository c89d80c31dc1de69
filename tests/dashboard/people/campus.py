"""Two providers whose user names are their own, and an admin."""

from datetime import timedelta

from dashboard.accounts.models import User
from fleet.models import Identity, Provider
from tests.support.scripted import ago, batch


def ran(owner, gpus=1, project="vision", state="succeeded", name=""):
    """A job that held its GPUs for an hour."""
    times = {"submitted_at": ago(7300), "started_at": (start := ago(7200)), "ended_at": start + timedelta(hours=1)}
    return batch(name or f"{owner}-in-{project}", state, owner=owner, gpus=gpus, project=project, **times)


class Campus:
    def __init__(self, add_script, poll, api, admin):
        self.poll, self.api, self.admin = poll, api, admin
        self.scripts = {name: add_script(name, same_usernames=False, site=name) for name in ("hpc", "cloud")}
        self.hpc, self.cloud = Provider.objects.get(name="hpc"), Provider.objects.get(name="cloud")

    def run(self, *jobs, at="hpc"):
        self.scripts[at].jobs += [ran(job) if isinstance(job, str) else job for job in jobs]
        self.poll("jobs")

    def preview(self, **body):
        reply = self.api.post("accounts/import/preview", body)
        assert reply.status_code == 200, reply.content
        return reply.json()

    def apply(self, **body):
        reply = self.api.post("accounts/import", body | {"fingerprint": self.preview(**body)["fingerprint"]})
        assert reply.status_code == 200, reply.content
        return reply.json()


def links():
    return {str(link): link.user.username for link in Identity.objects.all()}


def addresses():
    return dict(User.objects.exclude(username="boss").values_list("username", "email"))
