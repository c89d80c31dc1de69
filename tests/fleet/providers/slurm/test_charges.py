import pytest

from fleet.providers.reports import JobReport, JobState, QuotaReport
from fleet.providers.slurm.charges import quota_covers
from fleet.providers.slurm.quotas import Limit
from fleet.providers.slurm.schemas import OF_ASSOCIATIONS, Holder

LIMITS = {"parents": {"vision": "science", "science": "root"}, "partitions": {"gpu": [None, "capped"]}}
JOB = JobReport(
    native_id="1",
    state=JobState.RUNNING,
    owner="alice",
    project="vision",
    partition="gpu",
    qos="high",
    gpu_model="a100",
)


@pytest.mark.parametrize(
    "holder, model, covered",
    [
        (Holder("vision"), "", True),
        (Holder("science"), "A100", True),
        (Holder("science"), "t4", False),
        (Holder("nlp"), "", False),
        (Holder("vision", "alice"), "", True),
        (Holder("vision", "bob"), "", False),
        (Holder("science", "alice"), "", False),
        (Holder("vision", "alice", "debug"), "", False),
        (Holder(qos="high"), "", True),
        (Holder(qos="capped", user="alice"), "", True),
        (Holder(qos="low"), "", False),
        (Holder("science", qos="high"), "", False),  # a QOS's limit for each account does not reach down the tree
    ],
)
def test_which_limits_a_job_counts_against(holder, model, covered):
    quota = QuotaReport(key=Limit(holder, OF_ASSOCIATIONS[0], model).key, subject="", scope="", title="")
    assert quota_covers(LIMITS, quota, JOB) is covered
