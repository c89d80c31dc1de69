"""Release 0.1.0 kept one machine for all the nodes whose names begin alike."""

from importlib import import_module
from types import SimpleNamespace

from django.apps import apps
from django.db import connection

from fleet.models import Fault, Machine
from tests.fleet.test_machine_names import FIRST, SECOND, use
from tests.support.readings import card


def test_a_shared_machine_stays_with_its_name_and_its_namesake_gets_another(measure, api):
    second = card(0, 0, xid=79, uuid="GPU-b")
    measure({FIRST: [second], "gpu01": [card(0)]}, ago=10)  # as while the first node's own target was failing
    shared = Machine.objects.get(name=FIRST)
    Machine.objects.filter(pk=shared.pk).update(key="cn-hangzhou")

    migration = import_module("fleet.migrations.0007_machine_host_names")
    migration.keep_domains(apps, SimpleNamespace(connection=connection))
    measure({FIRST: [card(0, 90, xid=0)], SECOND: [second], "gpu01": [card(0, 5)]})

    assert use(api) == {FIRST: 90, SECOND: 0, "gpu01": 5}
    assert Machine.objects.get(key=FIRST).pk == shared.pk and Machine.objects.count() == 3
    assert list(Fault.objects.filter(ended_at=None).values_list("machine__name", "code")) == [(SECOND, 79)]
