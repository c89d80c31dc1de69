"""rediss:// against a real Redis with TLS."""

import runpy
from contextlib import closing

import pytest
from celery import Celery
from kombu import pools
from kombu.exceptions import OperationalError

from dashboard.ops.doctor import run_checks
from tests.support.authority import OldAuthority, be_as_strict_as_python_3_13
from tests.support.services import Redis
from tests.support.tools import ROOT, wait_for

pytestmark = pytest.mark.embedded  # it brings its own Redis


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with closing(Redis(OldAuthority(tmp_path_factory.mktemp("tls")))) as server:
        yield server


@pytest.mark.parametrize(
    ("address", "level", "said"),
    [
        ("127.0.0.1:{port}/0", "error", "certificate verify failed"),
        ("127.0.0.1:{port}/0?ssl_check_hostname=false", "error", "certificate verify failed"),
        ("localhost:{port}/0?ssl_ca_certs={ca}", "error", "Hostname mismatch"),
        ("127.0.0.1:{port}/0?ssl_ca_certs={ca}", "ok", "Redis answers."),
        ("127.0.0.1:{port}/0?ssl_ca_certs={ca}&ssl_cert_reqs=CERT_REQUIRED", "ok", "Redis answers."),
        ("127.0.0.1:{port}/0?ssl_cert_reqs=none", "warning", "its identity is not checked"),
    ],
)
def test_the_broker_and_doctor_verify_alike(redis, db, settings, monkeypatch, address, level, said):
    be_as_strict_as_python_3_13(monkeypatch)
    monkeypatch.setenv("REDIS_URL", "rediss://" + address.format(port=redis.port, ca=redis.authority.ca_file))
    loaded = runpy.run_path(ROOT / "dashboard/settings.py")
    pools.reset()  # it would hand out the last case's connection, whatever its TLS options
    with Celery(set_as_current=False, fixups=[]) as app:
        app.config_from_object(loaded, namespace="CELERY")
        if level == "error":
            with pytest.raises(OperationalError, match=said):
                app.send_task("nothing", queue="unread", retry=False, ignore_result=True)
        else:
            app.send_task("nothing", queue="unread", retry=False, ignore_result=True)
    settings.REDIS_URL, settings.CELERY_BROKER_USE_SSL = loaded["REDIS_URL"], loaded["CELERY_BROKER_USE_SSL"]
    check = next(check for check in run_checks() if check.subject == "broker")
    assert check.level == level and said in check.text


def test_up_is_running_only_with_a_redis_that_it_trusts(redis, deck, slurm):
    deck.apply(hpc=slurm.settings())
    deck.env["REDIS_URL"] = redis.url
    deck.start()
    wait_for(lambda: "Cannot connect" in deck.output and deck.answers(), "a worker to refuse it")
    assert deck.stop() == 0
    assert "certificate verify failed" in deck.output and "is running" not in deck.output and not slurm.requests

    deck.env["REDIS_URL"] += f"?ssl_ca_certs={redis.authority.ca_file}"
    deck.up()
    wait_for(lambda: slurm.requests, "a poll")
