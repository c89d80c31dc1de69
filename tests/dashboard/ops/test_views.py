import pytest
from django.db import OperationalError, connection

from dashboard.accounts.models import ApiToken
from tests.dashboard.ops.fixtures import silence


@pytest.mark.parametrize(
    ("dead", "words"),
    [
        ([], ["ok", "ok", "ok"]),
        (["polls"], ["ok", "not answering", "ok"]),
        (["actions"], ["ok", "ok", "not answering"]),
        (["beat", "polls", "actions"], ["not answering", "unknown", "unknown"]),
    ],
)
@pytest.mark.both_databases
def test_readiness_names_what_is_dead(alive, client, dead, words, django_assert_num_queries):
    silence(*dead)
    with django_assert_num_queries(1):
        reply = client.get("/readyz")
    assert reply.status_code == (503 if dead else 200)
    assert [line.partition(": ")[2] for line in reply.text.splitlines()] == ["ok", *words]


def test_healthz_never_asks_the_database_even_with_a_session(browse, django_assert_num_queries):
    client = browse("viewer")
    with django_assert_num_queries(0):
        assert client.get("/healthz").text == "ok\n"


def test_without_its_database_it_is_alive_and_not_ready(db, client):
    def refuse(*call):
        raise OperationalError("a password")

    with connection.execute_wrapper(refuse):
        assert (client.get("/healthz").status_code, client.get("/readyz").text) == (200, "database: not answering\n")
    assert client.get("/readyz").status_code == 503  # there is no heartbeat yet


def test_metrics_take_any_ordinary_token(client, person):
    ordinary, reporting = (ApiToken.issue(person("viewer"), report_only=only) for only in (False, True))
    tried = [
        client.get("/metrics", headers={"Authorization": f"Bearer {token}"}) for token in (ordinary, reporting, "x")
    ]
    assert [reply.status_code for reply in (*tried, client.get("/metrics"))] == [200, 401, 401, 401]
