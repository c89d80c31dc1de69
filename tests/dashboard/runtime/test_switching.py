import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from django.db import connection, connections, transaction

from dashboard.runtime.switching import USUAL, favour_transactions
from fleet.models import Provider

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def as_in_a_worker(monkeypatch):
    before = sys.getswitchinterval()
    sys.setswitchinterval(USUAL)
    monkeypatch.setattr(connections["default"], "execute_wrappers", list(connection.execute_wrappers))
    favour_transactions(connections["default"])
    yield
    sys.setswitchinterval(before)


def switches_often():
    return sys.getswitchinterval() < USUAL / 10


def test_threads_switch_often_only_until_the_commit():
    Provider.objects.count()
    assert not switches_often()
    with transaction.atomic():
        Provider.objects.count()
        assert switches_often()
    assert not switches_often()


def test_the_next_query_notices_a_rollback():
    with suppress(KeyError), transaction.atomic():
        Provider.objects.count()
        raise KeyError
    Provider.objects.count()
    assert not switches_often()


def test_a_query_of_another_thread_does_not_end_it():
    def query():
        with closing(connections["default"]) as own:
            favour_transactions(own)
            Provider.objects.count()

    with transaction.atomic(), ThreadPoolExecutor(1) as other:
        Provider.objects.count()
        other.submit(query).result()
        assert switches_often()
