"""Settings come from the environment, so the audit log learns of a change when the web server starts with it."""

from django.conf import settings

from fleet import audit
from fleet.models import AuditEntry
from fleet.permissions import Role
from fleet.providers.utils.text import clean


def record_settings() -> None:
    entries = AuditEntry.objects.filter(target_type="installation", verb="change").order_by("pk")
    known = {name: value for changes in entries.values_list("changes", flat=True) for name, _, value in changes}
    present = {name: clean(str(value), audit.MAX_TEXT) for name, value in _present().items() if value or name in known}
    before = {name: known.get(name, "not recorded") for name in present}
    audit.record("change", "installation", "gpudeck's settings", before, present)


def _present() -> dict[str, object]:
    """Those that decide who gets in, who sees what, and what is kept."""
    sso = settings.OIDC
    groups = sso.groups_by_role if sso else {}
    return {
        "privacy": "on" if settings.PRIVATE_JOBS else "off",
        "address": settings.PUBLIC_URL,
        "mail server": settings.EMAIL_HOST,
        "time zone": settings.TIME_ZONE,
        "days that history is kept": settings.RETENTION_DAYS,
        "hours that raw readings are kept": settings.METRICS_RAW_HOURS,
        "days that 5-minute readings are kept": settings.METRICS_5MIN_DAYS,
        "days that hourly readings are kept": settings.METRICS_HOURLY_DAYS,
        "single sign-on": sso.issuer if sso else "",
        **{f"groups of {role}s": ", ".join(sorted(groups.get(role, ()))) for role in Role.values},
    }
