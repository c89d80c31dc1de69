"""The topics whose mail has a link that is made at sending and never stored. Every command loads this module."""

from collections.abc import Callable

from dashboard.alerts.models import Delivery

secret_links: dict[str, Callable[[Delivery], str]] = {}


def register_secret_link(topic: str, path_for: Callable[[Delivery], str]) -> None:
    """For a person's messages that have no path of their own. `path_for` may raise NotDelivered."""
    secret_links[topic] = path_for
