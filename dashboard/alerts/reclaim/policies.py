"""Which policy applies to a workload, and whether it is exempt."""

from collections.abc import Sequence

from dashboard.alerts.models import Policy
from jobs.models import Job


def policy_for(policies: Sequence[Policy], jobs: Sequence[Job]) -> Policy | None:
    """The narrowest. `jobs` is one job, or a server and then what it runs as."""
    by_scope = {(policy.provider_id, policy.project.casefold()): policy for policy in policies}
    scopes: list[tuple[int | None, str]] = [(job.provider_id, job.project.casefold()) for job in jobs if job.project]
    scopes += [(None, job.project.casefold()) for job in jobs if job.project]
    scopes += [(job.provider_id, "") for job in jobs]
    return next((by_scope[scope] for scope in scopes if scope in by_scope), None)


def exemption(policy: Policy, jobs: Sequence[Job]) -> str:
    for job in jobs:
        lists = (
            ("owner", job.owner, policy.exempt_owners),
            ("project", job.project, policy.exempt_projects),
            ("partition", job.partition, policy.exempt_partitions),
            ("QOS", job.details.get("QOS"), policy.exempt_qos),
        )
        for what, value, exempt in lists:
            if value and value.casefold() in map(str.casefold, exempt):
                return f"Its {what} is exempt."
        if policy.exempt_limit and job.time_limit and job.time_limit * 60 <= policy.exempt_limit:
            return "Jobs with so short a time limit are exempt."
    return ""
