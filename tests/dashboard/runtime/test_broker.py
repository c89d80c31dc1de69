from types import SimpleNamespace

import pytest
from kombu import Connection

from dashboard.runtime.broker import MAX_WAIT_SECONDS, Transport


def test_a_worker_is_not_kept_waiting_so_it_can_stop_soon(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr("kombu.transport.virtual.base.monotonic", lambda: clock.now)
    monkeypatch.setattr(
        "kombu.transport.virtual.base.sleep", lambda seconds: setattr(clock, "now", clock.now + seconds)
    )
    options = dict.fromkeys(("data_folder_in", "data_folder_out", "control_folder"), str(tmp_path))
    broker = Connection(transport=Transport, transport_options=options | {"polling_interval": 0.1})
    with broker, pytest.raises(TimeoutError):
        broker.drain_events(timeout=2)
    assert clock.now == pytest.approx(MAX_WAIT_SECONDS)
