"""The shortcuts in loading rows give what Django's own ways do."""

import json

import pytest
from django.db import models

from fleet.quick import QuickJsonField
from jobs.models import Job


@pytest.mark.parametrize("deferred", [(), ("details", "name")])
def test_a_row_is_as_django_would_have_made_it(provider, monkeypatch, deferred):
    def attributes():
        job = Job.objects.defer(*deferred).get()
        return vars(job) | {"_state": (job._state.adding, job._state.db, job._state.fields_cache)}, job.name

    quick = attributes()
    monkeypatch.setattr(Job, "from_db", classmethod(models.Model.from_db.__func__))
    assert quick[1] == "train-1" and attributes() == quick


@pytest.mark.parametrize("value", [{"a": [1, 2.5, None, "é"]}, 2**70, 1e300, "\ud800", "", None])
def test_json_is_read_as_django_reads_it(value):
    read = QuickJsonField().from_db_value(json.dumps(value), None, None)
    assert (read, type(read)) == (value, type(value))
