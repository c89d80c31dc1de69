"""How this installation is set up, in words for admins. An address that can hold a password is never shown whole."""

from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from django.conf import settings
from django.db import connection

from dashboard.accounts.models import User
from dashboard.links import site_address
from fleet.db import dialect

_RETENTION = (
    "GPUDECK_RETENTION_DAYS",
    "GPUDECK_METRICS_RAW_HOURS",
    "GPUDECK_METRICS_5MIN_DAYS",
    "GPUDECK_METRICS_HOURLY_DAYS",
)


@dataclass(frozen=True)
class SiteSetting:
    name: Literal["privacy", "mail", "single_sign_on", "public_address", "time_zone", "retention", "mode"]
    title: str
    enabled: bool | None  # None for one that is not a switch
    value: str
    meaning: str
    how_to_change: str
    variables: tuple[str, ...]
    needs_attention: bool = False


def site_settings() -> list[SiteSetting]:
    return [_privacy(), _mail(), _single_sign_on(), _public_address(), _time_zone(), _retention(), _mode()]


def _privacy() -> SiteSetting:
    if on := settings.PRIVATE_JOBS:
        meaning = "Researchers and viewers see their own work, and other people's only as load. Operators see it all."
    else:
        meaning = "Everyone who can sign in sees every job, with its name, owner and usage. Logs stay private."
    how = "Set it to false to show everyone's work." if on else "Set it to true to hide other people's work."
    return SiteSetting("privacy", "Privacy", on, "", meaning, how, ("GPUDECK_PRIVATE_JOBS",))


def _mail() -> SiteSetting:
    variables = ("GPUDECK_EMAIL_URL", "GPUDECK_EMAIL_FROM")
    how = "Give the server as smtp+tls://USER:PASSWORD@HOST, and the sender's address."
    if not settings.EMAIL_HOST:
        meaning = "Nobody gets e-mail about their jobs. Reclaim cannot warn anyone, so it stops nothing."
        return SiteSetting("mail", "Mail", False, "", meaning, how, variables, needs_attention=True)
    if settings.DEMO:
        meaning = "The demo keeps its mail for you to read, and sends none. A real installation needs a mail server."
        return SiteSetting("mail", "Mail", True, "To the outbox", meaning, how, variables)
    tls = "with" if settings.EMAIL_USE_TLS or settings.EMAIL_USE_SSL else "without"
    value = f"{settings.EMAIL_HOST}, port {settings.EMAIL_PORT}, {tls} TLS"
    meaning = f"Alerts and reclaim's warnings are sent from {settings.DEFAULT_FROM_EMAIL}."
    if unreachable := User.objects.filter(is_active=True, email="").count():
        meaning += f" {unreachable:,} {'person has' if unreachable == 1 else 'people have'} no address to send them to."
    return SiteSetting("mail", "Mail", True, value, meaning, how, variables)


def _single_sign_on() -> SiteSetting:
    variables = tuple(f"GPUDECK_OIDC_{name}" for name in ("ISSUER", "CLIENT_ID", "CLIENT_SECRET", "RESEARCHER_GROUPS"))
    if sso := settings.OIDC:
        value = urlsplit(sso.issuer).hostname or ""
        meaning = (
            f"People's groups decide their roles, and a sign-in lasts {sso.session_hours} h. Local accounts work too."
        )
    else:
        value, meaning = "", "People sign in with a password, to an account that an admin has made."
    how = "Give the details from your OpenID Connect provider, and the groups of each role."
    return SiteSetting("single_sign_on", "Single sign-on", bool(sso), value, meaning, how, variables)


def _public_address() -> SiteSetting:
    address = settings.PUBLIC_URL
    if not address:
        meaning = f"Links in messages lead to {site_address()}, which other people may not be able to open."
    elif address.startswith("https:"):
        meaning = "Links in messages lead here, and browsers are held to HTTPS."
    else:
        meaning = "Links in messages lead here. It is not HTTPS, so passwords and tokens travel unencrypted."
    how = "Give the address that people use, with any path."
    return SiteSetting("public_address", "Public address", None, address or "Not set", meaning, how, ("GPUDECK_URL",))


def _time_zone() -> SiteSetting:
    meaning = "Days and months begin by this zone in usage, budgets and statements."
    how = "Give a name such as Europe/Berlin."
    return SiteSetting("time_zone", "Time zone", None, settings.TIME_ZONE, meaning, how, ("GPUDECK_TIME_ZONE",))


def _retention() -> SiteSetting:
    meaning = (
        "Ended jobs, faults, node history and the audit log are then deleted. "
        f"GPU readings are kept whole for {settings.METRICS_RAW_HOURS:,} h, by five minutes for "
        f"{_days(settings.METRICS_5MIN_DAYS)} and by the hour for {_days(settings.METRICS_HOURLY_DAYS)}."
    )
    how = "Give whole numbers. Lowering one deletes older data."
    return SiteSetting("retention", "Retention", None, _days(settings.RETENTION_DAYS), meaning, how, _RETENTION)


def _days(count: int) -> str:
    return f"{count:,} day{'s' * (count != 1)}"


def _mode() -> SiteSetting:
    server, redis = dialect().is_server, bool(settings.REDIS_URL)
    value = "Scaled" if server and redis else "Mixed" if server or redis else "Embedded"
    meaning = f"The data is in {connection.display_name}, and work is queued in {'Redis' if redis else 'files'}. "
    meaning += "Its processes can run on several hosts." if server and redis else "All its processes run on one host."
    how = "Scaled mode needs both. A backup carries the data over."
    return SiteSetting("mode", "Mode", None, value, meaning, how, ("DATABASE_URL", "REDIS_URL"))
