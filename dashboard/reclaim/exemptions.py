"""The "still need it" snooze, and an operator's exemption of one job."""

from datetime import timedelta

from django.db import transaction
from django.utils import timezone

from dashboard.alerts.models import show_on_job_page
from dashboard.reclaim.evaluation import close_case, withdraw_stop
from dashboard.reclaim.models import Case, Exemption, Policy, active_exemptions, policy_for
from fleet import audit
from fleet.actions.targets import Forbidden, Refusal
from fleet.models import ActionState
from fleet.permissions import Actor
from jobs.models import Job
from jobs.sync.linking import backing_jobs


@transaction.atomic
def keep(actor: Actor, job: Job, *, for_good: bool = False) -> Exemption:
    job = job.front or job
    if forbidden := actor.why_forbidden(None if for_good else job):
        raise Forbidden(forbidden)
    if job.ended:
        raise Refusal("The job has ended.")
    policy = policy_for(list(Policy.objects.all()), [job, backing_jobs([job])[job.pk]])
    if policy is None:
        raise Refusal("No reclaim policy applies to this job.")
    outcome = f"{actor.name} exempted it." if for_good else f"{actor.name} still needs it."
    if case := Case.objects.select_for_update().filter(job=job, closed_at=None).first():
        if not withdraw_stop(case, outcome) and case.action and case.action.state != ActionState.FAILED:
            raise Refusal("It is too late: the stop has been sent.")
        close_case(case, outcome)
    before = _audit_values(job)
    exemption, new = Exemption.objects.get_or_create(job=job)
    if new or exemption.until:  # a snooze does not cut an exemption short
        exemption.until = None if for_good else timezone.now() + timedelta(seconds=policy.snooze)
        exemption.granted_by, exemption.times = actor.name, exemption.times + 1
        exemption.save()
    audit.record("exempt" if for_good else "keep", "job", job, before, _audit_values(job))
    show_on_job_page()
    return exemption


@transaction.atomic
def release(actor: Actor, job: Job) -> None:
    if forbidden := actor.why_forbidden(None):
        raise Forbidden(forbidden)
    job = job.front or job
    before = _audit_values(job)
    Exemption.objects.filter(job=job).update(until=timezone.now())
    audit.record("release", "job", job, before, _audit_values(job))
    show_on_job_page()


def _audit_values(job: Job) -> audit.Values:
    exemption = active_exemptions().filter(job=job).first()
    return {"kept from reclaim until": exemption and (exemption.until or "the job ends")}
