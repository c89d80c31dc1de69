"""Checking a destination's address, and handing one message to a mail server or a service.

Services are reached through Apprise, which is imported late because it is slow to load.
"""

import re
import smtplib
import ssl
from dataclasses import dataclass
from email.utils import parseaddr
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.mail import EmailMessage
from django.core.validators import validate_email

from dashboard.alerts.models import Phase, Severity

if TYPE_CHECKING:
    from apprise import NotifyBase

EMAIL = "E-mail"
MAX_ADDRESS = 2000
ANSWER_SECONDS = 30.0
# Only services that are reached over HTTP. Apprise also has kinds that run programs, or use the desktop or syslog.
_CHATS = {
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
}
PAGERDUTY, OPSGENIE, APPRISE_API, WEBHOOK = "PagerDuty", "Opsgenie", "Apprise API", "Webhook"
SERVICES = _CHATS | {
    PAGERDUTY: ("pagerduty",),
    OPSGENIE: ("opsgenie",),
    APPRISE_API: ("apprise", "apprises"),
    WEBHOOK: ("json", "jsons", "form", "forms", "xml", "xmls"),
}
READ_BY_PEOPLE = (EMAIL, *_CHATS)  # the rest are machine receivers
_DEDUPLICATING = (PAGERDUTY, OPSGENIE)  # a repeat with the same key does no harm
_LEVELS: dict[str, str] = {Severity.CRITICAL: "failure", Severity.WARNING: "warning"}
_SERVICE_OF = {scheme: service for service, schemes in SERVICES.items() for scheme in schemes}
# The first reads a file. The rest would pass a token on, hide a failure, or outlast a worker's claim.
_REFUSED_OPTIONS = ("template", "redirect", "optional", "retry", "wait", "cto", "rto")


class NotDelivered(Exception):
    """Its text is ours, and holds no part of an address."""

    def __init__(self, why: str, *, permanent: bool = False) -> None:
        super().__init__(why)
        self.permanent = permanent


class Unavailable(NotDelivered):
    """The recipient's other messages would fare no better just now."""


class Unanswered(Unavailable):
    """It may have arrived."""


class BadAddress(ValueError):
    """Its text never repeats the address."""


@dataclass(frozen=True, kw_only=True)
class Notification:
    subject: str
    body: str
    key: str
    phase: str
    topic: str
    severity: str
    url: str


def service_of(address: str) -> str:
    if len(address) > MAX_ADDRESS or not address.isprintable() or " " in address:
        raise BadAddress(f"Give one address, with no spaces, of at most {MAX_ADDRESS:,} characters.")
    if "://" in address:
        service, parts = _parse(address)
        _plugin(service, parts)
        return service
    try:
        validate_email(address)
    except ValidationError:
        raise BadAddress("Give an e-mail address, or an Apprise address such as slack://….") from None
    return EMAIL


def _parse(address: str) -> tuple[str, dict[str, Any]]:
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
    return service, parts


def _plugin(service: str, parts: dict[str, Any]) -> "NotifyBase":
    import apprise

    asset = apprise.AppriseAsset(app_id="gpudeck", app_desc="gpudeck", async_mode=False, http_redirects=False)
    plugin = apprise.Apprise.instantiate(parts, asset=asset)
    if plugin is None:
        raise BadAddress(f"This is not a complete {service} address. Apprise's documentation gives its form.")
    return plugin


def send_mail(address: str, subject: str, body: str, message_id: str, stop_url: str = "") -> None:
    """A retry repeats `message_id`, by which mail systems know a second copy. A POST to `stop_url` unsubscribes."""
    if not settings.EMAIL_HOST:
        raise NotDelivered("No mail server is set up.", permanent=True)
    if not f"{settings.EMAIL_HOST_USER}{settings.EMAIL_HOST_PASSWORD}".isascii():  # smtplib sends nothing else
        raise NotDelivered("The user name and password for the mail server must be ASCII. An admin can change them.")
    subject = subject.replace("=?", "= ?")  # mail programs would decode what follows into any text at all
    domain = parseaddr(settings.DEFAULT_FROM_EMAIL)[1].rpartition("@")[2]
    headers = {"Auto-Submitted": "auto-generated", "Message-ID": f"<{message_id}@{domain}>"}
    if stop_url:
        headers |= {"List-Unsubscribe": f"<{stop_url}>", "List-Unsubscribe-Post": "List-Unsubscribe=One-Click"}
    # A server's own words can quote the address or the login, so only its code is kept.
    try:
        sent = EmailMessage(f"[gpudeck] {subject}", body, to=[address], headers=headers).send()
    except smtplib.SMTPRecipientsRefused as error:
        code = min(code for code, _ in error.recipients.values())
        raise NotDelivered(f"The mail server refused the address ({code}).", permanent=code >= 500) from None
    except smtplib.SMTPAuthenticationError as error:
        raise NotDelivered(f"The mail server refused the user name or password ({error.smtp_code}).") from None
    except smtplib.SMTPResponseException as error:
        raise NotDelivered(f"The mail server refused the message ({error.smtp_code}).") from None
    except smtplib.SMTPNotSupportedError:
        raise NotDelivered("The mail server does not offer the TLS or sign-in that gpudeck is set up for.") from None
    except ssl.SSLError as error:
        raise NotDelivered(f"No TLS connection to the mail server could be made ({error.reason}).") from None
    except OSError as error:
        raise NotDelivered(f"The mail server did not answer ({error.strerror or type(error).__name__}).") from None
    except ValueError:
        sent = 0
    if not sent:
        raise NotDelivered("The e-mail address is not valid.", permanent=True)


def escape_for_chat(text: str) -> str:
    """Chat services read mentions, links and markup in plain text too."""
    text = text.replace("<", "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}").replace("`", "'")
    text = text.replace(">", "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}").replace("](", "] (")
    return text.replace("@", "\N{FULLWIDTH COMMERCIAL AT}").replace("&", "\N{FULLWIDTH AMPERSAND}")


def send_to_service(address: str, notification: Notification) -> None:
    try:
        service, parts = _parse(address)
        plugin = _plugin(service, parts | _options(service, parts, notification))
    except BadAddress as error:
        raise NotDelivered(str(error), permanent=True) from None
    if service == OPSGENIE and notification.phase == Phase.RESOLVED:
        _close_in_opsgenie(plugin, notification)
    else:
        _notify(service, plugin, notification)


def _options(service: str, parts: dict[str, Any], notification: Notification) -> dict[str, Any]:
    """What replaces the address's own options. A key or action fixed there would join all alerts into one."""
    key, phase = notification.key, notification.phase
    headers = parts.get("headers", {}) | {"X-Gpudeck-Id": key, "X-Gpudeck-Status": phase}
    if service == PAGERDUTY:
        action = "resolve" if phase == Phase.RESOLVED else "trigger"
        return {"dedup": key, "action": action, "click": parts.get("click") or notification.url, "overflow": "truncate"}
    if service == OPSGENIE:  # unbatched, each responder gets a request, and the alias would swallow all but the first
        return {"alias": key, "action": "new", "batch": True, "overflow": "truncate"}
    if service == WEBHOOK:
        fields = {"id": key, "status": phase, "kind": notification.topic, "severity": notification.severity}
        return {"headers": headers, "payload": fields | {"url": notification.url} | parts["payload"]}
    if service == APPRISE_API:
        return {"headers": headers}
    return {"overflow": parts.get("overflow", "split")}  # a chat service refuses or cuts what is too long


def _notify(service: str, plugin: "NotifyBase", notification: Notification) -> None:
    import apprise

    level = "info" if notification.phase == Phase.RESOLVED else _LEVELS.get(notification.severity, "info")
    # Apprise reports a socket's time-out like a refused connection, so the limit of the whole call must come first.
    plugin.socket_read_timeout = ANSWER_SECONDS + 5
    result = apprise.Apprise(plugin).notify(
        notification.body, notification.subject, level, apprise.NotifyFormat.TEXT, timeout=ANSWER_SECONDS
    )
    if result:
        return
    if result.timeout_count:
        raise _unanswered(service)
    # Its own words can quote the address, so only the status is taken from them.
    log = " ".join(entry.message for entry in result.logs())
    if status := re.search(r"error=([1-5]\d\d)\b", log):
        raise _refused(service, int(status[1]))
    if "connection error" in log.lower():
        raise _unreachable(service)
    raise NotDelivered(f"{service} did not take the message. Check the address, and the room that it names.")


def _close_in_opsgenie(plugin: Any, notification: Notification) -> None:
    """Apprise closes only alerts that the same object has made, and reports success when it knows of none."""
    import httpx
    from apprise.plugins.opsgenie import OPSGENIE_API_LOOKUP

    try:
        reply = httpx.post(
            f"{OPSGENIE_API_LOOKUP[plugin.region_name]}/{notification.key}/close",
            params={"identifierType": "alias"},
            headers={"Authorization": f"GenieKey {plugin.apikey}"},
            json={"source": "gpudeck", "note": notification.body},
            verify=plugin.verify_certificate,
            timeout=ANSWER_SECONDS,
        )
    except httpx.ReadTimeout:
        raise _unanswered(OPSGENIE) from None
    except httpx.TransportError:
        raise _unreachable(OPSGENIE) from None
    if not reply.is_success:
        raise _refused(OPSGENIE, reply.status_code)


def _unanswered(service: str) -> Unanswered:
    why = f"{service} did not answer within {ANSWER_SECONDS:g} s, so the message may or may not have arrived."
    return Unanswered(why, permanent=service not in _DEDUPLICATING)


def _unreachable(service: str) -> Unavailable:
    return Unavailable(f"{service} could not be reached, or it hung up.")


def _refused(service: str, status: int) -> NotDelivered:
    return (Unavailable if status == 429 else NotDelivered)(f"{service} answered HTTP {status}.")
