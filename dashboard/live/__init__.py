"""Pages that refresh themselves. docs/architecture.md says how the parts work together."""

from dashboard.live.fragments import Context, Fragment, Subject
from dashboard.live.state import latest_version, state_for
from dashboard.live.views import live_view, reader_of

__all__ = ["Context", "Fragment", "Subject", "latest_version", "live_view", "reader_of", "state_for"]
