"""How the installation is set up, in the API."""

from typing import Any

from ninja import Field, Router, Schema

from dashboard.api.actions import Problem
from dashboard.api.auth import ApiRequest, require_admin
from dashboard.site_settings.installation import site_settings

router = Router(tags=["settings"])


class SiteSettingOut(Schema):
    name: str = Field(description="privacy, mail, single_sign_on, public_address, time_zone, retention or mode")
    title: str
    enabled: bool | None = Field(description="Null for one that is not a switch")
    value: str
    meaning: str
    how_to_change: str
    variables: list[str] = Field(description="The environment variables that set it")
    needs_attention: bool


class SiteSettingList(Schema):
    items: list[SiteSettingOut]
    next: None = None


@router.get("/settings", response={200: SiteSettingList, 403: Problem})
def list_settings(request: ApiRequest) -> dict[str, Any]:
    """As the web process that answers was started, and without secrets. For admins."""
    require_admin(request)
    return {"items": site_settings()}
