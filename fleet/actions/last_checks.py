"""An action that no person asked for can lose its grounds while it waits. Its source gets the last word."""

from collections.abc import Callable

from fleet.models import Action

_by_source: dict[str, Callable[[Action], None]] = {}


def register_last_check(source: str, check: Callable[[Action], None]) -> None:
    """`check` runs just before the action is sent, once its target has been read again, and may raise a Refusal."""
    _by_source[source] = check


def run_last_check(action: Action) -> None:
    if check := _by_source.get(action.source):
        check(action)
