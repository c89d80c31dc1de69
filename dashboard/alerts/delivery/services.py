"""Destinations' addresses, and sending through Apprise. It is imported late, because it is slow to load."""

import re
from typing import TYPE_CHECKING

from django.core.exceptions import ValidationError
from django.core.validators import validate_email

from dashboard.alerts.delivery.errors import NotDelivered

if TYPE_CHECKING:
    from apprise import NotifyBase

EMAIL = "E-mail"
MAX_ADDRESS = 2000
# Only services that are reached over HTTP. Apprise also has kinds that run programs, or use the desktop or syslog.
SERVICES = {
    "Slack": ("slack",),
    "Discord": ("discord",),
    "Microsoft Teams": ("workflow", "workflows"),
    "Mattermost": ("mmost", "mmosts"),
    "Rocket.Chat": ("rocket", "rockets"),
    "Google Chat": ("gchat",),
    "Matrix": ("matrix", "matrixs"),
    "Telegram": ("tgram",),
    "Webex": ("webex", "wxteams"),
    "Zulip": ("zulip",),
    "ntfy": ("ntfy", "ntfys"),
    "Gotify": ("gotify", "gotifys"),
    "Pushover": ("pover",),
    "PagerDuty": ("pagerduty",),
    "Opsgenie": ("opsgenie",),
    "Apprise API": ("apprise", "apprises"),
    "Webhook": ("json", "jsons", "form", "forms", "xml", "xmls"),
}
_SERVICE_OF = {scheme: service for service, schemes in SERVICES.items() for scheme in schemes}
# The first reads a file. The rest would pass a token on, hide a failure, or outlast a worker's claim.
_REFUSED_OPTIONS = ("template", "redirect", "optional", "retry", "wait", "cto", "rto")


class BadAddress(ValueError):
    """Its text never repeats the address."""


def service_of(address: str) -> str:
    if len(address) > MAX_ADDRESS or not address.isprintable() or " " in address:
        raise BadAddress(f"Give one address, with no spaces, of at most {MAX_ADDRESS:,} characters.")
    if "://" in address:
        return _load(address)[0]
    try:
        validate_email(address)
    except ValidationError:
        raise BadAddress("Give an e-mail address, or an Apprise address such as slack://….") from None
    return EMAIL


def _load(address: str) -> tuple[str, "NotifyBase"]:
    import apprise
    from apprise.plugins import url_to_dict

    kinds = f"These kinds are: {', '.join(SERVICES)}. For a plain webhook, write jsons://HOST/PATH."
    if address.partition("://")[0].lower() not in (*_SERVICE_OF, "https"):  # a service's own webhook address
        raise BadAddress(f"This kind of address is not allowed. {kinds}")
    try:
        parts = url_to_dict(address) or {}  # type: ignore[no-untyped-call]
    except (TypeError, ValueError):
        parts = {}
    if (service := _SERVICE_OF.get(parts.get("schema", ""))) is None:
        raise BadAddress(f"This is not an address of an allowed kind, or a part of it is missing. {kinds}")
    for option in _REFUSED_OPTIONS:
        if option in parts.get("qsd", {}):
            raise BadAddress(f"The option '{option}' is not allowed.")
    asset = apprise.AppriseAsset(app_id="gpudeck", app_desc="gpudeck", async_mode=False, http_redirects=False)
    plugin = apprise.Apprise.instantiate(parts, asset=asset)
    if plugin is None:
        raise BadAddress(f"This is not a complete {service} address. Apprise's documentation gives its form.")
    return service, plugin


def inert(text: str) -> str:
    """Chat services read mentions, links and markup in plain text too."""
    text = text.replace("<", "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}").replace("`", "'")
    text = text.replace(">", "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}").replace("](", "] (")
    return text.replace("@", "\N{FULLWIDTH COMMERCIAL AT}").replace("&", "\N{FULLWIDTH AMPERSAND}")


def send_to_service(address: str, subject: str, body: str, level: str) -> None:
    import apprise

    try:
        service, plugin = _load(address)
    except BadAddress as error:
        raise NotDelivered(str(error), for_good=True) from None
    result = apprise.Apprise(plugin).notify(body, subject, level, apprise.NotifyFormat.TEXT)
    if result:
        return
    # Its own words can quote the address, so only the status is taken from them.
    status = re.search(r"error=([1-5]\d\d)\b", " ".join(entry.message for entry in result.logs()))
    raise NotDelivered(f"{service} answered HTTP {status[1]}." if status else f"{service} could not be reached.")
