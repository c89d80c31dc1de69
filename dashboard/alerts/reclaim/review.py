"""Opening and closing cases. Whatever changes about a workload or its policy closes its case: warnings start anew."""

from collections.abc import Sequence

from dashboard.alerts.extensions import attempt_of
from dashboard.alerts.models import Case, Mode, Policy
from dashboard.alerts.reclaim import reprieves
from dashboard.alerts.reclaim.idleness import Idleness, survey
from dashboard.alerts.reclaim.policies import exemption, policy_for
from dashboard.alerts.reclaim.steps import Round, Steps
from dashboard.alerts.scene import Scene
from dashboard.alerts.turn import Turn
from fleet.db import chunks
from fleet.models import Provider

NO_WINDOW = float(2**31)  # seconds for which nothing has been idle
POLICY_CHANGED = "Its policy changed."


def review(turn: Turn, scene: Scene) -> None:
    policies = list(Policy.objects.select_related("provider"))
    unclosed = Case.objects.filter(closed_at=None).select_related("job", "action", "first_warning", "second_warning")
    cases = list(unclosed)
    windows = [min(item.warn_after, item.later_warn_after) for item in policies if item.mode != Mode.OFF]
    if not (windows or cases):
        return
    found = survey(scene, min(windows, default=NO_WINDOW), [case.attempt_id for case in cases])
    providers = Provider.objects.in_bulk()
    for job in [*(case.job for case in cases), *(item.job for item in found.values())]:
        job.provider = providers[job.provider_id]
    spared = set(reprieves.standing().values_list("job", flat=True))
    busy = {case.job_id for case in cases}
    new = []
    for item in found.values():
        policy = _applying(policies, item, spared)
        if isinstance(policy, str) or item.job.pk in busy:
            continue
        if item.since and item.seconds >= policy.windows(from_start=item.from_start)[0]:
            busy.add(item.job.pk)
            new.append(_case(policy, item))
    for some in chunks(new):
        with turn.writing():
            cases += Case.objects.bulk_create(some)
    cases.sort(key=lambda case: (case.idle_since, case.pk))  # the longest idle is the first to be stopped
    shared = Round(turn, scene)
    for case in cases:
        grounds = _grounds(case, found.get(case.attempt_id), policies, spared)
        if isinstance(grounds, str):
            Steps(shared, case).end(grounds)
        else:
            Steps(shared, case).go_on(*grounds)
    shared.finish()


def why_not_now(case: Case) -> str:
    """What speaks against stopping it at this moment, read afresh."""
    found = survey(Scene(), NO_WINDOW, [case.attempt_id])
    spared = set(reprieves.standing().values_list("job", flat=True))
    grounds = _grounds(case, found.get(case.attempt_id), list(Policy.objects.all()), spared)
    if isinstance(grounds, str):
        return grounds
    policy, item = grounds
    return item.doubt or (POLICY_CHANGED if item.seconds < policy.windows(from_start=item.from_start)[2] else "")


def _grounds(
    case: Case, item: Idleness | None, policies: Sequence[Policy], spared: set[int]
) -> tuple[Policy, Idleness] | str:
    """What the case rests on, or why it is over."""
    if item is None:
        return "The job ended." if case.job.ended else "It was suspended, requeued or is stopping."
    if isinstance(policy := _applying(policies, item, spared), str):
        return policy
    return _why_over(case, policy, item) or (policy, item)


def _applying(policies: Sequence[Policy], item: Idleness, spared: set[int]) -> Policy | str:
    """The policy, or why there is none."""
    policy = policy_for(policies, item.jobs)
    if policy is None or policy.mode == Mode.OFF:
        return "No policy applies any more."
    if any(job.pk in spared for job in item.jobs):
        return "It is still needed."
    return exemption(policy, item.jobs) or policy


def _case(policy: Policy, item: Idleness) -> Case:
    assert item.since
    return Case(
        policy=policy,
        trial=policy.mode == Mode.TRIAL,
        job=item.job,
        job_attempt=attempt_of(item.job),
        attempt=item.attempt,
        gpus=item.gpus,
        idle_since=item.since,
    )


def _why_over(case: Case, policy: Policy, item: Idleness) -> str:
    if (case.policy_id, case.trial) != (policy.pk, policy.mode == Mode.TRIAL):
        return POLICY_CHANGED
    if (case.job_id, case.job_attempt) != (item.job.pk, attempt_of(item.job)):
        return "It was requeued or replaced."
    if case.idle_since != item.since:
        return "It went back to work, or its readings broke off."
    return POLICY_CHANGED if item.seconds < policy.windows(from_start=item.from_start)[0] else ""
