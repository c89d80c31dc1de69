"""How talking to a provider fails."""

from enum import StrEnum


class Cause(StrEnum):
    UNREACHABLE = "unreachable"
    CERTIFICATE = "certificate"
    TIMEOUT = "timeout"
    AUTH = "auth"
    FORBIDDEN = "forbidden"
    RATE_LIMITED = "rate_limited"
    NOT_OFFERED = "not_offered"
    NOT_FOUND = "not_found"
    REFUSED = "refused"
    BAD_REPLY = "bad_reply"
    TOO_LARGE = "too_large"
    SERVER = "server"
    SETTINGS = "settings"


# After one of these, a request may have been carried out although no answer says so.
_OPEN_OUTCOMES = frozenset({Cause.TIMEOUT, Cause.BAD_REPLY, Cause.TOO_LARGE, Cause.SERVER})


class ProviderError(Exception):
    """A failure with a message fit to show to people: plain words and no credentials."""

    def __init__(self, cause: Cause, message: str, *, retry_after: float | None = None, status: int = 0) -> None:
        super().__init__(message)
        self.cause = cause
        self.retry_after = retry_after
        self.status = status  # of the HTTP reply, where there was one
        self.learned: dict[str, object] = {}  # facts to keep although the poll failed

    @property
    def may_have_acted(self) -> bool:
        return self.cause in _OPEN_OUTCOMES


class Oversized(ProviderError):
    """gpudeck's own limit on a reply's length, where `Cause.TOO_LARGE` can also be the provider's."""

    def __init__(self, message: str, length: int | None = None) -> None:
        super().__init__(Cause.TOO_LARGE, message)
        self.length = length  # in bytes, if the reply states it


class Unanswered(ProviderError):
    """The connection ended after the request began, and before any reply."""
