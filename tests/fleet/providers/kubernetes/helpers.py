from django.apps import apps

from jobs.models import Job

SLICE = "nvidia.com/mig-1g.5gb"


def job(name="train"):
    return Job.objects.get(name=name)


def assert_nothing_planted_is_kept(caplog):
    """Every secret in the tests' objects starts with PLANTED-."""
    rows = [list(model._base_manager.values_list()) for model in apps.get_models()]
    assert "PLANTED-" not in repr(rows) + repr([record.getMessage() for record in caplog.get_records("call")])
