"""Every table that grows is pruned here."""

from datetime import timedelta
from typing import Any

from celery import shared_task
from django.conf import settings
from django.contrib.admin.models import LogEntry
from django.contrib.sessions.models import Session
from django.db.models import Q, QuerySet
from django.utils import timezone

from dashboard.accounts.models import ApiToken, Revocation, SetupLink, SignInAttempt
from dashboard.alerts import models as alerts
from dashboard.reclaim import models as reclaim
from dashboard.reservation_requests.models import ReservationRequest
from fleet import node_intervals, reservations
from fleet.batches import delete_in_steps
from fleet.metrics import history
from fleet.models import Action, AuditEntry, CardChange, Fault, Machine, Node, NodeEvent, NodeInterval
from fleet.polling.projects import prune_projects
from jobs.capacity import retention as capacity
from jobs.capacity.demand.recording import expired_days
from jobs.capacity.replay.models import Replay
from jobs.efficiency.summaries import mark_lapsed
from jobs.failures.suspects.models import Suspect
from jobs.models import Job, JobEvent
from jobs.queue.scoring import expired_forecasts
from jobs.sync.sweeps.upkeep import prune_sweeps
from jobs.usage import ledger
from jobs.usage.models import SeenName
from jobs.usage.statements import expired_statement_rows


@shared_task
def prune() -> None:
    now = timezone.now()
    cutoff = now - timedelta(days=settings.RETENTION_DAYS)
    history.prune()
    ledger.prune()
    prune_projects(SeenName.objects.filter(kind="project"))
    mark_lapsed()
    unread = (Q(gpus_at=None) | Q(gpus_at__lt=cutoff)) & (Q(host_at=None) | Q(host_at__lt=cutoff))
    expired: list[QuerySet[Any]] = [
        Job.objects.filter(ended_at__lt=cutoff, listed=False),
        JobEvent.objects.filter(at__lt=cutoff),
        Node.objects.filter(retired_at__lt=cutoff),
        NodeEvent.objects.filter(at__lt=cutoff),
        NodeInterval.objects.filter(ended_at__lt=min(cutoff, now - node_intervals.KEPT)),
        AuditEntry.objects.filter(at__lt=cutoff),
        Action.objects.filter(requested_at__lt=cutoff),
        Fault.objects.filter(ended_at__lt=cutoff),
        CardChange.objects.filter(seen_at__lt=cutoff),
        Machine.objects.filter(unread, series__chunks=None),
        LogEntry.objects.filter(action_time__lt=cutoff),
        ApiToken.objects.filter(Q(revoked_at__lt=cutoff) | Q(expires_at__lt=cutoff)),
        Revocation.objects.filter(at__lt=cutoff),
        SignInAttempt.objects.filter(at__lt=now - SignInAttempt.WINDOW),
        SetupLink.objects.filter(expires_at__lt=now),
        Session.objects.filter(expire_date__lt=now),
        Suspect.objects.filter(cleared_at__lt=cutoff),
        Replay.objects.filter(asked_at__lt=cutoff),
        expired_forecasts(now),
        expired_days(),
        reservations.expired_rows(cutoff),
        ReservationRequest.objects.filter(decided_at__lt=cutoff, ends_at__lt=cutoff),
        *expired_statement_rows(),
        *capacity.expired_rows(),
        *alerts.expired_rows(now, cutoff),
        *reclaim.expired_rows(now, cutoff),
    ]
    for rows in expired:
        delete_in_steps(rows)
    prune_sweeps(cutoff)
