"""The list of jobs."""

from datetime import date
from typing import Any
from urllib.parse import urlencode

from django.conf import settings
from django.db.models import QuerySet
from django.http import HttpResponse

from dashboard.accounts.permissions import SignedInRequest
from dashboard.live import Context, Fragment, latest_version, live_view, reader_of
from dashboard.pagination import Table, flag, merged_page, parameters, provider_names, whole_number
from dashboard.tables import folded_rows
from dashboard.views.subjects import person_subject
from fleet.actions.targets import Invalid, targets_named
from fleet.models import Partition
from fleet.permissions import Actor
from fleet.polling.freshness import Freshness
from fleet.projects import TOPIC as PROJECTS_TOPIC
from fleet.providers.reports import LIVE_STATES, JobState
from jobs.failures.models import TOPIC as FAILURES_TOPIC
from jobs.filters import STATE_CHOICES, STATE_GROUPS, filter_jobs, project_names
from jobs.models import Job, Sweep
from jobs.permissions import visible_sweeps
from jobs.queue.outlook import QUEUE_TOPIC
from jobs.sorts import job_sorts, sweep_sorts
from jobs.sweeps.finding import folded, is_selective
from jobs.usage.people import TOPIC as PEOPLE_TOPIC

PAGE_SIZE = 50
LIST_TOPICS = ("jobs", "actions", "metrics", QUEUE_TOPIC, FAILURES_TOPIC)
NOT_IN_ROWS = ("messages", "panels", "details", "aliases", "runs_as", "recorded_outcome", "observed_at")
FILTERS = (
    "sweep",
    "cause",
    "q",
    "state",
    "provider",
    "owner",
    "person",
    "project",
    "partition",
    "kind",
    "node",
    "model",
    "since",
    "until",
)


def job_list(request: SignedInRequest) -> HttpResponse:
    given = parameters(request, *FILTERS)
    if given["state"] not in STATE_CHOICES:
        given["state"] = "all" if given["since"] or given["until"] or given["sweep"] or given["cause"] else "active"
    flags = {name: flag(request, name) for name in ("mine", "gpu")}
    filters: dict[str, Any] = given | flags
    folds = not (flag(request, "each") or given["sweep"])

    def content(actor: Actor, sources: list[Freshness]) -> Context:
        try:
            found = folded(actor, filters) if folds else (filter_jobs(actor, **filters), Sweep.objects.none())
            problem = ""
        except Invalid as error:
            found, problem = (Job.objects.none(), Sweep.objects.none()), str(error)
        jobs, sweeps = _for_rows(found[0]), found[1].select_related("provider").defer("provider__facts")
        states, sorts = STATE_GROUPS.get(given["state"], {given["state"]}), job_sorts()
        # Live jobs have an index of their own. By any other, the database might have to pass all the ended ones first.
        indexed = ["submitted"] if states <= LIVE_STATES else list(sorts)
        if (states <= LIVE_STATES or given["since"]) and not given["sweep"]:
            jobs = jobs.order_by(
                "-submitted_at"
            )  # counted from the newest, or all the older ones would be passed first
        tables = [Table(sweeps, sweep_sorts(), "first_job"), Table(jobs, sorts)]
        page = merged_page(request, tables, "-submitted", PAGE_SIZE, () if given["sweep"] else indexed)
        return {
            "page": page,
            "rows": folded_rows(page.rows, _for_rows(Job.objects.all())),
            "of_sweep": visible_sweeps(actor).filter(pk=sweep).first()
            if (sweep := whole_number(given["sweep"]))
            else None,
            "tasks_query": urlencode({name: value for name, value in filters.items() if value}),
            "selective": is_selective(filters),
            "given": given,
            "problem": problem,
            "selectable": actor.can_act,
            "leads": not actor.sees_everyone and bool(actor.reach),
            "only_live": states <= LIVE_STATES,
            "only_waiting": states == {JobState.QUEUED},
            "only_ended": states.isdisjoint(LIVE_STATES),
        }

    def frame() -> Context:
        return {
            "given": given,
            "selectable": reader.can_act,
            "flags": flags | {"each": flag(request, "each")},
            "route": "job_act",
            "verbs": targets_named("job").bulk_verbs,
            "states": STATE_CHOICES,
            "providers": provider_names(),
            "partitions": sorted({*Partition.objects.values_list("name", flat=True), given["partition"]} - {""}),
            "extra": {
                name: given[name]
                for name in ("owner", "person", "kind", "node", "model", "sweep", "cause")
                if given[name]
            },
            "projects": list(filter(None, dict.fromkeys([*project_names(reader), given["project"]]))),
            "span": [(name, given[name], "date" if _is_date(given[name]) else "text") for name in ("since", "until")],
            "zone": settings.TIME_ZONE,
        }

    def leads() -> bool:
        with latest_version(request):
            return bool(reader.reach)

    reader = reader_of(request)
    of_names = [PROJECTS_TOPIC, PEOPLE_TOPIC] if given["project"] or given["person"] else []
    if reader.sees_everyone and not flags["mine"]:
        fragment = Fragment([*LIST_TOPICS, *of_names], content, common=True)
    elif STATE_GROUPS.get(given["state"], {given["state"]}) <= LIVE_STATES and (flags["mine"] or not leads()):
        fragment = Fragment(of_names, content, subject=person_subject(request.user))
    else:
        fragment = Fragment([*LIST_TOPICS, *of_names], content)
    return live_view(request, "jobs/list", fragment, frame)


def _for_rows(jobs: QuerySet[Job]) -> QuerySet[Job]:
    return jobs.defer(*NOT_IN_ROWS).prefetch_related("provider")


def _is_date(text: str) -> bool:
    """Whether a date field can hold it. It would silently drop a time of day, or a mistake."""
    try:
        return not text or date.fromisoformat(text).isoformat() == text
    except ValueError:
        return False
