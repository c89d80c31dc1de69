"""The announcement and the help links in the API."""

from datetime import datetime
from typing import Any

from django import forms as django_forms
from django.db import transaction
from django.shortcuts import get_object_or_404
from ninja import Field, Router, Schema, Status

from dashboard.announcements import forms
from dashboard.announcements.models import Announcement, HelpLink, posted
from dashboard.api.actions import Problem
from dashboard.api.auth import ApiRequest
from fleet.actions.targets import Invalid
from jobs.spellings import require_admin

router = Router(tags=["settings"])

REFUSALS = dict.fromkeys((403, 404, 422), Problem)


class AnnouncementFields(Schema):
    text: str
    url: str = ""
    ends_at: datetime | None = Field(None, description="Null shows it until it is removed")
    important: bool = False
    on_walls: bool = True


class HelpLinkIn(Schema):
    label: str
    url: str
    on_walls: bool = False


class HelpLinkOut(HelpLinkIn):
    id: int


class PostedOut(Schema):
    announcement: AnnouncementFields | None = Field(description="Null if there is none, or if it has ended")
    links: list[HelpLinkOut]


def _saved(form: "django_forms.ModelForm[Any]") -> Any:
    if not form.is_valid():
        said = (f"{name}: {errors[0]}".removeprefix("__all__: ") for name, errors in form.errors.items())
        raise Invalid(" ".join(said))
    forms.save(form.instance)
    return form.instance


@router.get("/announcement", response=PostedOut)
def get_announcement(request: ApiRequest) -> dict[str, Any]:
    """With the help links."""
    return posted()._asdict()


@router.post("/announcement", response={200: AnnouncementFields, **REFUSALS})
def post_announcement(request: ApiRequest, body: AnnouncementFields) -> Any:
    """Replaces the one that there is. For admins."""
    require_admin(request.auth)
    with transaction.atomic():
        return _saved(forms.AnnouncementForm(body.model_dump(), instance=Announcement.objects.first()))


@router.post("/announcement/remove", response={204: None, 403: Problem})
def remove_announcement(request: ApiRequest) -> Status[None]:
    """For admins."""
    require_admin(request.auth)
    forms.remove(Announcement())
    return Status(204, None)


@router.post("/help_links", response={201: HelpLinkOut, **REFUSALS})
def add_help_link(request: ApiRequest, body: HelpLinkIn) -> Status[Any]:
    """For admins."""
    require_admin(request.auth)
    with transaction.atomic():
        return Status(201, _saved(forms.HelpLinkForm(body.model_dump())))


@router.post("/help_links/{int:link_id}/remove", response={204: None, **REFUSALS})
def remove_help_link(request: ApiRequest, link_id: int) -> Status[None]:
    """For admins."""
    require_admin(request.auth)
    forms.remove(get_object_or_404(HelpLink, pk=link_id))
    return Status(204, None)
