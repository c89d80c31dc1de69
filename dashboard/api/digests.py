"""The weekly digest in the API."""

from datetime import date
from typing import Any

from ninja import Field, Router, Schema

from dashboard.accounts.models import User
from dashboard.api.actions import Problem
from dashboard.api.auth import ApiRequest
from dashboard.digests import subscriptions
from dashboard.digests.contents import digest_for
from dashboard.digests.views import PreviewForm
from dashboard.digests.wording import body_of, subject_of
from fleet.actions.targets import Invalid
from jobs.spellings import require_admin

router = Router(tags=["alerts"])


class Choice(Schema):
    subscribed: bool


class DigestOut(Choice):
    first_day: date
    last_day: date
    subject: str
    body: str | None = Field(description="Null if there is nothing to tell, in which case no mail is sent")


@router.get("/digest", response={200: DigestOut, 403: Problem, 422: Problem, 503: Problem})
def preview_digest(request: ApiRequest, week: date | None = None, person: str = "") -> dict[str, Any]:
    """Your digest of last week, or of the week that has this day. An admin can name another account."""
    if person:
        require_admin(request.auth)
    if not (form := PreviewForm({"week": week, "person": person})).is_valid():
        raise Invalid(form.problem)
    reader = form.cleaned_data["person"] or User.objects.get(pk=request.auth.user_id or 0)
    digest = digest_for(reader.as_actor(), form.cleaned_data["week"])
    return {
        "subscribed": subscriptions.is_subscribed(reader),
        "first_day": digest.first,
        "last_day": digest.last,
        "subject": subject_of(digest),
        "body": body_of(digest) if digest.parts else None,
    }


@router.post("/digest", response=Choice)
def choose_digest(request: ApiRequest, body: Choice) -> Choice:
    """Asks for the weekly mail, or stops it."""
    subscriptions.choose(User.objects.get(pk=request.auth.user_id or 0), body.subscribed)
    return body
