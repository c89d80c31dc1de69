"""What 0.1.0 left waiting or standing, put through the migration's steps."""

from datetime import timedelta
from importlib import import_module

import pytest
from django.apps import apps

from dashboard.alerts import extensions
from dashboard.alerts.evaluation import evaluate
from dashboard.alerts.kinds import TOPICS
from dashboard.alerts.models import Alert, Delivery, Destination, ExtensionRequest
from jobs.models import Job
from jobs.usage.models import Budget
from jobs.usage.tasks import account
from tests.support.scripted import batch, quota

migration = import_module("dashboard.alerts.migrations.0004_fill_keys")


@pytest.mark.parametrize("request_is", ["pending", "approved"])
def test_waiting_messages_get_todays_keys_and_words_without_names(provider, script, poll, person, request_is):
    Destination.objects.create(name="ops", service="Webhook", topics=list(TOPICS))
    script.quotas = [quota("secret", limit=1, used=1)]
    poll()
    evaluate(everything=True)
    extensions.ask(person("researcher", "alice").as_actor(), Job.objects.get(), 600, "A secret")
    ExtensionRequest.objects.update(state=request_is)
    waiting = Delivery.objects.filter(state="waiting").order_by("pk").values_list("key", "phase")
    today = list(waiting.all())
    Delivery.objects.update(key="", phase="event", anonymous={}, tries=1, error="Webhook answered HTTP 500.")
    migration.fill_messages(apps, None)
    migration.fill_errors(apps, None)
    assert (list(waiting.all()), Destination.objects.get().status) == (
        today[: 1 + (request_is == "pending")],
        "failing",
    )
    assert [item.anonymous for item in Delivery.objects.order_by("pk")] == [
        {"subject": "A quota on cloud is at 100%", "body": "", "path": "/quotas/"},
        {"subject": "Someone asks for more time", "body": "", "path": "/alerts/requests/"},
    ]


def test_a_budgets_standing_alert_is_not_raised_again(clock, script, wait, person):
    clock.now = (clock.now + timedelta(days=1)).replace(hour=12)
    script.jobs = [batch(gpus=60, project="vision")]
    Budget.objects.create(project="vision", gpu_hours=0.1)
    Budget.objects.create(user=person("researcher", "alice"), gpu_hours=0.1)
    wait(1, account)
    for alert in Alert.objects.all():
        alert.key = " ".join(alert.key.split()[:2])
        alert.save()
    migration.name_budgets_in_keys(apps, None)
    wait(1, account)
    assert (Alert.objects.count(), Alert.objects.open().count()) == (2, 2)
