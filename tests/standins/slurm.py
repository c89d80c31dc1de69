"""The slurmrestd stand-in, as the shared contract suite asks for it."""

from tests.standins.base import StandIn
from tests.support.fake_slurm import FakeCluster, job, settings


class SlurmStandIn(StandIn):
    kind = "slurm"
    paged = False

    def __init__(self):
        self.cluster = FakeCluster()
        self.cluster.jobs.append(job(2, "PENDING"))
        super().__init__()

    def settings(self, **more):
        return settings(self.url) | more

    def answer(self, request):
        return self.cluster.answer(request.method, request.path, request.query, request.headers, request.json)

    def revoke(self):
        self.cluster.token = "another"

    def clear(self):
        self.cluster.jobs = []

    def add_novelties(self):
        for record in (*self.cluster.jobs, *self.cluster.nodes, *self.cluster.partitions):
            record["novelty"] = {"nested": [1, None]}
        self.cluster.jobs[0]["job_state"] = ["HIBERNATING", "DREAMING"]
        return "1"

    def corrupt(self):
        self.cluster.jobs[0]["nodes"] = {"not": "a host list"}
        return "1"
