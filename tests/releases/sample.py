"""A small gpudeck with rows in every table. Most come from the product's own code, run against a stand-in cluster."""

import uuid
from contextlib import closing
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from unittest import mock

from django.test import Client
from django.utils import timezone

from dashboard.accounts.models import ApiToken, User, digest
from dashboard.alerts import evaluation
from dashboard.alerts.kinds import KINDS
from dashboard.alerts.models import Delivery, Destination, Watched
from dashboard.ops.keys import ENCRYPTED_FIELDS
from dashboard.reclaim.models import Case
from dashboard.wall.models import Display
from fleet import config, encryption
from fleet.actions import engine as action_engine
from fleet.models import Provider
from fleet.polling import engine as poll_engine
from jobs.usage.models import Budget
from tests.releases.answers import PASSWORD, TOKEN, all_models
from tests.support.fake_slurm import NOW, FakeSlurm, job, past_job
from tests.support.ports import free_port
from tests.support.readings import card, store_readings

TEXT = 'Zoë\'s "模型" \\N\t%s'  # what a careless copy would mangle


def build():
    admin = User.objects.create_user("ada", "ada@example.org", PASSWORD, role="admin")
    ApiToken.objects.create(user=admin, digest=digest(TOKEN), prefix=TOKEN[:10])
    with closing(FakeSlurm()) as slurm, mock.patch("fleet.broker.enqueue"):
        slurm.jobs += [job(2, "PENDING", name="größe-模型"), job(3, first=2, gpus=1)]
        ran = {"submitted": NOW - 900, "start": NOW - 800, "end": NOW - 100}
        slurm.history.append(past_job(4, "FAILED", code=1, user="bob", **ran))
        hpc = _provider("hpc", "slurm", slurm.settings())
        hpc.identities.create(username="alice", user=admin)
        _poll(hpc)
        exporter = _provider(
            "gpus", "exporter", {"targets": [f"http://127.0.0.1:{free_port()}/metrics"], "site": "hpc"}
        )
        for minutes in range(130, -1, -5):
            cards = {"gpu01": [card(0), card(1, xid=None if minutes else 48)]}
            store_readings(exporter, cards, timezone.now() - timedelta(minutes=minutes))
        client = Client(headers={"Authorization": f"Bearer {TOKEN}", "Host": "localhost"})
        _post(client, "jobs/1/metrics", {"step": 10, "total_steps": 100, "loss": 0.25})
        for route, body in (("jobs/1/extend", {"minutes": 30, "reason": "deadline"}), ("jobs/3/stop", {})):
            action_engine.advance(_post(client, route, body)["id"])
        _poll(hpc)
        address = encryption.encrypt({"address": f"json://127.0.0.1:{free_port()}/hook"})
        Destination.objects.create(name="Chat", service="JSON", secret=address, topics=list(KINDS))
        evaluation.evaluate()
    Display.add("Lobby", [hpc])
    Budget.objects.create(project=TEXT, money=Decimal("1.5"), currency="EUR")
    for model in all_models():
        _any_row(model)
    Case.objects.update(closed_at=timezone.now())  # a restore closes open ones
    Delivery.objects.update(state="delivered", due_at=None, delivered_at=timezone.now())  # and drops waiting ones
    Watched.objects.update(minutes=[])  # and forgets these


def _provider(name, kind, settings):
    adapter = config.adapter_for(kind)
    config.save_provider(name, adapter, config.validate(name, adapter, settings, Path(), {}))
    return Provider.objects.get(name=name)


def _poll(provider):
    for feed in provider.feeds.all():
        poll_engine.poll(feed.pk, force=True)


def _post(client, route, body):
    reply = client.post(f"/api/v1/{route}", body, content_type="application/json")
    assert reply.status_code in (200, 202), reply.content
    return reply.json()


def _any_row(model):
    """Makes one up for a table that is still empty, so that a new app is covered without a line here."""
    if not model._base_manager.exists():
        asked = [field for field in model._meta.concrete_fields if field is not model._meta.auto_field]
        values = {field.name: _any_value(field) for field in asked if not (field.null or field.has_default())}
        model._base_manager.bulk_create([model(**values)])
    return model._base_manager.order_by("pk").first()


def _any_value(field):
    if field.is_relation:
        return _any_row(field.related_model)
    if field.choices:
        return field.flatchoices[0][0]
    if ENCRYPTED_FIELDS.get(field.model._meta.label) == field.name:
        return encryption.encrypt({"secret": "made up"})
    moment = timezone.now().replace(microsecond=120_000)
    by_type = {
        **dict.fromkeys(("CharField", "TextField"), TEXT[: field.max_length]),
        "BinaryField": bytes(range(256)),
        "BooleanField": True,
        "DateField": moment.date(),
        "DateTimeField": moment,
        "DecimalField": Decimal("1.5"),
        "DurationField": timedelta(seconds=1.5),
        "FloatField": 0.1 + 0.2,
        "JSONField": {},
        "SlugField": "made-up",
        "TimeField": moment.time(),
        "UUIDField": uuid.uuid4(),
    }
    return by_type.get(field.get_internal_type(), 1)
