"""The causes of failures in the API: the lines that show one, and the table of rules."""

from datetime import datetime
from typing import Any, Literal

from django.core.exceptions import ValidationError
from django.shortcuts import get_object_or_404
from ninja import Field, Router, Schema, Status

from dashboard.api.actions import Problem
from dashboard.api.auth import ApiRequest
from fleet.actions.targets import Forbidden, Invalid, Refusal
from fleet.providers.errors import told
from jobs.failures import site_rules
from jobs.failures.evidence import latest_failure, read_evidence
from jobs.failures.kinds import Kind, Whose
from jobs.failures.models import SiteRule
from jobs.failures.rules import Role, all_rules
from jobs.failures.wording import ADVICE, Cause, cause_of
from jobs.logs import may_read_log, why_not_theirs
from jobs.permissions import visible_jobs
from jobs.spellings import require_admin

router = Router(tags=["jobs"])

REFUSALS = dict.fromkeys((403, 404, 422), Problem)


class CauseOut(Schema):
    kind: Kind
    whose: Literal["job", "site"] | None = Field(description="Null where that cannot be told")
    title: str
    evidence: str
    advice: str
    node: str | None = Field(description="Only where the evidence points to one")

    @staticmethod
    def resolve_whose(cause: Cause) -> str | None:
        return cause.whose or None

    @staticmethod
    def resolve_node(cause: Cause) -> str | None:
        return cause.node or None


class EarlierFailureOut(Schema):
    attempt: int = Field(description="Counted from 1")
    ended_at: datetime
    cause: CauseOut


class EvidenceOut(Schema):
    cause: CauseOut
    lines: list[str] = Field(description="Of its log, ending with the one that shows the cause")
    part: str = Field(description="Which of its logs")


class RuleIn(Schema):
    phrase: str = Field(description="Words that the line holds, in any case. It is no pattern")
    kind: Kind
    whose: Whose
    evidence: str = Field(description="It follows “Its log shows that”")
    advice: str = Field("", description="Empty: the kind's usual next step")


class RuleOut(Schema):
    id: int | None = Field(description="Null for a built-in rule")
    phrase: str | None
    patterns: list[str] = Field(description="Regular expressions, for a line in lower case")
    kind: Kind
    whose: Literal["job", "site"] | None
    evidence: str
    advice: str


class RuleList(Schema):
    items: list[RuleOut]
    next: None = None


@router.get("/jobs/{int:job_id}/cause", response={200: EvidenceOut, 403: Problem, 404: Problem, 409: Problem})
def get_evidence(request: ApiRequest, job_id: int) -> dict[str, Any]:
    """Reads the end of a failed job's log now. For its owner and operators."""
    job = get_object_or_404(visible_jobs(request.auth), pk=job_id)
    if not may_read_log(request.auth, job):
        raise Forbidden(why_not_theirs(request.auth, job))
    reading = read_evidence(latest_failure(job))
    if reading.error:
        raise Refusal(told(reading.error.explanation, admin=request.auth.is_admin))
    if (failure := latest_failure(job)) is None:
        raise Refusal("It has not failed.")
    found = reading.finding
    return {"cause": cause_of(failure), "lines": found.lines if found else [], "part": found.part if found else ""}


def _rules() -> list[dict[str, Any]]:
    own = {row.name: row for row in SiteRule.objects.all()}
    return [
        {
            "id": own[name].pk if name in own else None,
            "phrase": own[name].phrase if name in own else None,
            "patterns": rule.patterns,
            "kind": rule.kind,
            "whose": rule.whose or None,
            "evidence": rule.evidence,
            "advice": rule.advice or ADVICE[rule.kind],
        }
        for name, rule in all_rules().items()
        if rule.role is not Role.WRAPPER
    ]


@router.get("/cause_rules", response={200: RuleList, 403: Problem})
def list_rules(request: ApiRequest) -> dict[str, Any]:
    """In the order in which they are tried. For admins."""
    require_admin(request.auth)
    return {"items": _rules()}


@router.post("/cause_rules", response={201: RuleOut, **REFUSALS})
def add_rule(request: ApiRequest, body: RuleIn) -> Status[dict[str, Any]]:
    """For admins."""
    require_admin(request.auth)
    row = SiteRule(**{name: value.strip() for name, value in body.model_dump(mode="json").items()})
    try:
        row.full_clean()
    except ValidationError as error:
        raise Invalid(" ".join(f"{name}: {said[0]}" for name, said in error.message_dict.items())) from None
    site_rules.save_rule(row)
    return Status(201, next(rule for rule in _rules() if rule["id"] == row.pk))


@router.post("/cause_rules/{int:rule_id}/remove", response={204: None, **REFUSALS})
def remove_rule(request: ApiRequest, rule_id: int) -> Status[None]:
    """For admins."""
    require_admin(request.auth)
    site_rules.remove_rule(get_object_or_404(SiteRule, pk=rule_id))
    return Status(204, None)
