"""What earlier releases left waiting or open, put through the migrations' steps."""

from datetime import UTC, datetime, timedelta
from importlib import import_module

import pytest
from django.apps import apps
from django.utils import timezone

from dashboard.alerts import extensions
from dashboard.alerts.evaluation import evaluate
from dashboard.alerts.kinds import TOPICS
from dashboard.alerts.models import Alert, Delivery, Destination, ExtensionRequest
from dashboard.alerts.templatetags.alerts import detail_for_viewer
from jobs.models import Job
from jobs.usage.models import Budget
from jobs.usage.tasks import account
from tests.support.scripted import batch, quota

fill_keys = import_module("dashboard.alerts.migrations.0004_fill_keys")
detail_time = import_module("dashboard.alerts.migrations.0007_detail_time_and_reclaim_app")

pytestmark = pytest.mark.both_databases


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
    fill_keys.fill_messages(apps, None)
    fill_keys.fill_errors(apps, None)
    assert (list(waiting.all()), Destination.objects.get().status) == (
        today[: 1 + (request_is == "pending")],
        "failing",
    )
    assert [item.anonymous for item in Delivery.objects.order_by("pk")] == [
        {"subject": "A quota on cloud is at 100%", "body": "", "path": "/quotas/"},
        {"subject": "Someone asks for more time", "body": "", "path": "/alerts/requests/"},
    ]


def test_a_budgets_open_alert_is_not_raised_again(clock, script, wait, person):
    clock.now = (clock.now + timedelta(days=1)).replace(hour=12)
    script.jobs = [batch(gpus=60, project="vision")]
    Budget.objects.create(project="vision", gpu_hours=0.1)
    Budget.objects.create(user=person("researcher", "alice"), gpu_hours=0.1)
    wait(1, account)
    for alert in Alert.objects.all():
        alert.key = " ".join(alert.key.split()[:2])
        alert.save()
    fill_keys.name_budgets_in_keys(apps, None)
    wait(1, account)
    assert (Alert.objects.count(), Alert.objects.open().count()) == (2, 2)


SUMMER, WINTER = "25 Oct 2026, 02:30 CEST", "25 Oct 2026, 02:30 CET"  # the hour that comes twice
IN_SUMMER, IN_WINTER = (f'<time datetime="2026-10-25T02:30:00+0{hours}:00"' for hours in (2, 1))
OLD_DETAILS = [  # the kind, the stored text, and how a page's text starts
    ("idle", f"Idle since {SUMMER} (<b>). Owner: a, on b.", f"Idle since {IN_SUMMER}"),
    ("deadline", f"Its time is up at {WINTER}. Owner: {SUMMER}, on b.", f"Its time is up at {IN_WINTER}"),
    ("server_ready", f"That was on {SUMMER}. Owner: a, on b.", f"That was on {IN_SUMMER}"),
    ("job_finished", f"It ran for 2 h. That was on {SUMMER}.", f"It ran for 2 h. That was on {IN_SUMMER}"),
    ("job_failed", f"<b>Down {WINTER}. That was on {SUMMER}.", f"&lt;b&gt;Down {WINTER}. That was on {IN_SUMMER}"),
    ("idle", "Idle since 25 Oct 2026, 02:30 UTC.", None),  # the site has changed its zone since
    ("idle", "Idle since 31 Feb 2026, 02:30 CET.", None),
    ("job_failed", f"A disk broke. That was on {WINTER}. Owner: a, on b.", None),  # not when the job ended
    ("node_down", f"Idle since {SUMMER}. That was on {SUMMER}.", None),  # a provider's reason
]


def test_only_the_times_that_gpudeck_wrote_become_values_and_the_text_stays(provider):
    Job.objects.update(ended_at=datetime(2026, 10, 25, 0, 30, 20, tzinfo=UTC))
    common = {"job": Job.objects.get(), "seen_at": timezone.now()}
    for key, (kind, text, _) in enumerate(OLD_DETAILS):
        Alert.objects.create(kind=kind, key=key, detail=text, **common)
    with timezone.override("Europe/Berlin"):
        detail_time.take_times_out(apps, None)
        for alert, (_, text, start) in zip(Alert.objects.order_by("pk"), OLD_DETAILS, strict=True):
            shown = detail_for_viewer(alert)
            assert (alert.full_detail, shown.count("<time ")) == (text, 1 if start else 0)
            assert shown.startswith(start or text) and "<b>" not in shown
        detail_time.put_times_back(apps, None)
    assert list(Alert.objects.order_by("pk").values_list("detail", "detail_time")) == [
        (text, None) for _, text, _ in OLD_DETAILS
    ]
