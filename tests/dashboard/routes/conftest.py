"""One row of each kind that the table of routes names."""

from datetime import timedelta

import pytest
from django.utils import timezone

from dashboard.accounts.models import ApiToken
from dashboard.alerts.models import Alert, Destination, ExtensionRequest, Watch
from dashboard.announcements.models import Announcement, HelpLink
from dashboard.digests.models import Subscription
from dashboard.digests.subscriptions import stop_link
from dashboard.reclaim.models import Policy
from dashboard.reservation_requests.models import ReservationRequest
from dashboard.wall.models import Display
from fleet import catalog
from fleet.models import Fault, GpuSpelling, Identity, Node
from jobs.capacity.models import Tariff
from jobs.capacity.replay.models import Replay
from jobs.failures.models import SiteRule
from jobs.models import Job, Sweep
from jobs.sweeps.rerun import select_failed
from jobs.usage.models import Budget, Price
from tests.support.projects import state_project
from tests.support.readings import card
from tests.support.reruns import array_with_a_bad_node


@pytest.fixture
def prepared(provider, slurm, poll, person, api, work, measure):
    """The ids that the table names, and the rows of those that a dialog can act on."""
    slurm.jobs.append(slurm.jobs[0] | {"job_id": 2, "user_name": "someone", "account": "audio"})
    slurm.jobs += array_with_a_bad_node(1, 2)
    poll("jobs")
    ApiToken.issue(person("admin"))
    targets = {"job": Job.objects.get(native_id="1"), "other_job": Job.objects.get(native_id="2")}
    targets["node"] = Node.objects.first()
    targets |= {"provider": provider, "quota": provider.quotas.create(key="own", observed_at=timezone.now())}
    ids = {name: target.pk for name, target in targets.items()}
    ids |= {"user": person("viewer", "bystander").pk}
    ids |= {"token": person("admin").tokens.get().pk, "action": work(api.ask(1, "extend", {"minutes": 1})).pk}
    measure({"gpu01": [card(0, xid=48)]})
    ids["fault"] = Fault.objects.get().pk
    assert api.post(f"jobs/{ids['job']}/metrics", {"step": 1}).status_code == 200
    GpuSpelling.objects.create(spelling="small", name="T4")
    catalog.changed()
    now = timezone.now()
    for name in ("job", "other_job", "fleet"):
        alert = Alert.objects.create(
            kind="idle", key=name, severity="warning", job_id=ids.get(name), seen_at=now, raised_at=now
        )
        ids[f"{name}_alert"] = alert.pk
    asked = {"job_id": ids["job"], "user": person("researcher", "alice"), "minutes": 5}
    ids["request"] = ExtensionRequest.objects.create(**asked).pk
    ids["watch"] = Watch.objects.create(user=person("admin"), model="a100", gpus=1, expires_at=now).pk
    ids["destination"] = Destination.objects.create(name="chat").pk
    ids["policy"] = Policy.objects.create(provider_id=ids["provider"]).pk
    ids["link"] = Identity.objects.create(provider_id=ids["provider"], username="b", user_id=ids["user"]).pk
    ids["tariff"] = Tariff.objects.create(site="hpc", since="2025-01-01", pue=2).pk
    ids["price"] = Price.objects.create(model="a100", per_hour=2, currency="EUR").pk
    Announcement.objects.create(text="Scratch is full")
    ids["help_link"] = HelpLink.objects.create(label="Guide", url="https://example.org/guide").pk
    ids["subscriber"] = Subscription.objects.create(user=person("admin"), wanted=True).pk
    ids["signature"] = stop_link(person("admin")).split("/")[-2]
    ids["budget"] = Budget.objects.create(project="vision", gpu_hours=10).pk
    ids["tomorrow"] = f"{timezone.localtime(now + timedelta(days=1)):%Y-%m-%d}T12:00"
    times = {"starts_at": now + timedelta(hours=1), "ends_at": now + timedelta(hours=2)}
    ids["reservation"] = provider.reservations.create(
        name="fix", nodes=["gpu02"], maintenance=True, listed=False, **times
    ).pk
    ids["next_week"] = f"{timezone.localtime(now + timedelta(days=7)):%Y-%m-%d}T12:00"
    asked = {"provider": provider, "partition": "gpu", "model": "a100", "gpus": 2, "users": ["alice"]}
    times = {"starts_at": now + timedelta(days=8), "ends_at": now + timedelta(days=9)}
    ids["gpu_request"] = ReservationRequest.objects.create(user=person("researcher", "alice"), **asked, **times).pk
    ids |= {"sweep": Sweep.objects.get().pk, "task": Job.objects.get(state="failed").pk}
    ids["sweep_attempt"] = select_failed(Sweep.objects.get()).attempt
    ids["cause_rule"] = SiteRule.objects.create(phrase="a phrase", kind="network", whose="site", evidence="it is").pk
    asked = {"provider": provider, "first_day": now.date(), "last_day": now.date(), "remove_nodes": ["gpu01"]}
    ids["replay"] = Replay.objects.create(**asked, state="done", stored_result='{"verdict":"too_little_history"}').pk
    ids["wall_secret"] = Display.add("Lobby").split("/")[2]
    ids["display"] = Display.objects.get().pk
    ids["project"] = targets["job"].project
    state_project("old-name", joined_to="faculty")
    return ids, targets
