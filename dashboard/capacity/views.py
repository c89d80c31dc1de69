"""The capacity report. It does not refresh itself: what is being read or printed holds still."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from django.conf import settings
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import render
from django.utils import timezone
from django.views.decorators.http import require_safe

from dashboard.accounts.permissions import SignedInRequest
from dashboard.capacity import files
from dashboard.capacity.picture import Picture, gpu_count, layer_labels
from dashboard.capacity.query import given_grouping, given_scope
from dashboard.live import Context
from dashboard.pagination import parameters
from dashboard.report_periods import period_choices
from fleet import catalog
from fleet.cache import one_version, shared
from fleet.capacity import fleet_groups
from fleet.models import Provider
from fleet.polling.freshness import freshness
from fleet.racks import in_natural_order
from jobs.capacity.report import Line, Report, report
from jobs.capacity.scope import GROUPINGS, Scope
from jobs.usage.periods import moment_of
from jobs.usage.reports import NotReady
from jobs.usage.selections import BadPeriod, all_seen_names

LABELS = {"model": "GPU model", "partition": "Partition", "site": "Site"}
FULL_PCT = 90  # of the GPUs in service, on average over a day
NOTEWORTHY_PCT = 0.5  # less than this of a figure is a poll's lag, and gets no remark
_BLANK_LABELS = {"model": "No known model", "partition": "No partition", "site": ""}


class Row(NamedTuple):
    line: Line
    name: str


@require_safe
def capacity_page(request: SignedInRequest) -> HttpResponse:
    given, by = parameters(request, "from", "to", *GROUPINGS), given_grouping(request)
    context: Context = {"given": given, "by": by, "labels": LABELS, "by_label": LABELS[by], "zone": settings.TIME_ZONE}
    with one_version():
        choices = {name: list(dict.fromkeys(filter(None, (*it, given[name])))) for name, it in _choices().items()}
        context |= {"periods": period_choices(), "choices": choices}
        try:
            scope = context["scope"] = given_scope(request)
            given |= {"from": str(scope.first), "to": str(scope.last)}
            found = report(scope, by)
        except (BadPeriod, NotReady) as error:
            status = 400 if isinstance(error, BadPeriod) else 503
            return render(request, "capacity/report.html", context | {"problem": str(error)}, status=status)
        sources = [it for it in freshness() if scope.site in ("", it.provider.site)]
        context["sources"] = [item.shown_to(admin=request.user.is_admin) for item in sources]
        return render(request, "capacity/report.html", context | _content(scope, by, found))


@require_safe
def capacity_file(request: SignedInRequest) -> HttpResponseBase:
    return _file(request, files.capacity_csv, files.TABLES)


@require_safe
def energy_file(request: SignedInRequest) -> HttpResponseBase:
    return _file(request, files.energy_csv, GROUPINGS)


def _file(
    request: SignedInRequest, make: Callable[[str, Scope], HttpResponseBase], tables: Sequence[str]
) -> HttpResponseBase:
    if (by := request.GET.get("by", "model")) not in tables:
        return HttpResponse(f"by: choose one of {', '.join(tables)}.", content_type="text/plain", status=400)
    try:
        return make(by, given_scope(request))
    except (BadPeriod, NotReady) as error:
        return HttpResponse(str(error), content_type="text/plain", status=400 if isinstance(error, BadPeriod) else 503)


@shared()
def _choices() -> dict[str, list[str]]:
    seen, nodes, known = all_seen_names("model", "partition"), [node for node, _ in fleet_groups()], catalog.current()
    spellings = {*seen["model"], *(model for node in nodes for model in node.gpu_models)}
    partitions = [*(name for node in nodes if node.gpus for name in node.partitions), *seen["partition"]]
    found = {
        "model": {model.name for spelling in spellings for model in known.models(spelling)},
        "partition": {name.casefold(): name for name in partitions if "," not in name}.values(),
        "site": set(Provider.objects.values_list("site", flat=True)),
    }
    return {kind: sorted(names, key=in_natural_order) for kind, names in found.items()}


def _content(scope: Scope, by: str, found: Report) -> Context:
    total, energy = found.total.figures, found.energy.total
    shared_rows = found.shared_nodes and (by == "partition" or bool(scope.partition))
    labels = layer_labels(measured=bool(total.measured_gpu_hours), shared=found.shared_nodes and bool(scope.partition))
    known_since = found.nodes_known_since
    elsewhere = (total.gpu_hours or 0) - total.compared_gpu_hours
    in_no_row = total.compared_gpu_hours - sum(line.figures.compared_gpu_hours for line in found.lines)
    return {
        "report": found,
        "figures": total,
        "energy": energy,
        "picture": Picture(found.days, labels) if found.lines else None,
        "rows": [Row(line, line.key or _BLANK_LABELS[by]) for line in found.lines],
        "total": Row(found.total, "Total"),
        "energy_rows": [(line.key or _BLANK_LABELS[by], line.energy) for line in found.energy.lines],
        "shared_rows": shared_rows,
        "reaches_today": scope.last >= timezone.localdate(found.as_of),
        "energy_cut": found.energy.until and found.energy.until < moment_of(scope.edges[1]),
        "known_late": known_since and timezone.localdate(known_since) >= scope.first,
        "says": _summary(found),
        "notes": {
            "elsewhere": _noteworthy(elsewhere, total.gpu_hours),
            "unseen": _noteworthy(total.unknown_gpu_hours, total.installed_gpu_hours),
            "unwatched": _noteworthy(
                (total.installed_gpu_hours or 0) - total.compared_installed_gpu_hours, total.installed_gpu_hours
            ),
            "unnamed": (by == "model" or scope.model) and _noteworthy(found.unnamed_gpu_hours, total.gpu_hours),
            "apart": by == "partition" and _noteworthy(in_no_row, total.gpu_hours),
            "uncertain": _noteworthy(total.uncertain_gpu_hours, total.gpu_hours),
            "draining": _noteworthy(total.draining_gpu_hours or 0, total.down_gpu_hours),
            "unmetered": _noteworthy(energy.unmetered_gpu_hours, energy.metered_gpu_hours),
            "unmetered_jobs": _noteworthy(energy.unmetered_job_gpu_hours, energy.metered_gpu_hours),
        },
    }


def _noteworthy(part: float, whole: float | None) -> float:
    return part if 100 * part > NOTEWORTHY_PCT * (whole or 0) else 0


def _percent(part: float | None, whole: float | None) -> float | None:
    return 100 * part / whole if part is not None and whole else None


def _mean_gpus(days: Sequence[tuple[float, float]]) -> str:
    """Each has its GPUs and its hours, so that the first minutes of today do not count as a day."""
    return gpu_count(sum(gpus * hours for gpus, hours in days) / sum(hours for _, hours in days)) if days else ""


def _summary(found: Report) -> Context:
    """The figures of the opening sentences."""
    total = found.total.figures
    compared = [it for it in found.days if it.figures.allocated_pct is not None]
    usable = [(it.stack.allocated, it.stack.allocated + it.stack.free) for it in compared]
    queues = [(it.queued, it.day) for it in found.days if it.queued]
    ranked = [line for line in found.lines if line.key and line.figures.allocated_pct is not None]
    ranked.sort(key=lambda line: line.figures.allocated_pct or 0)
    known = [it for it in found.days if it.nodes_known]
    queued_on = [(it.queued, it.hours) for it in known or found.days if it.queued is not None]
    return {
        "gpus": _mean_gpus([(sum(it.stack), it.hours) for it in known]),
        "days": len(compared),
        "full_days": sum(100 * held >= FULL_PCT * could for held, could in usable if could),
        "full_pct": FULL_PCT,
        "fullest": ranked[-1] if len(ranked) > 1 else None,
        "emptiest": ranked[0] if len(ranked) > 1 else None,
        "measured_pct": _percent(total.measured_gpu_hours, total.gpu_hours),
        "down_pct": _percent(total.down_gpu_hours, total.installed_gpu_hours),
        "planned_pct": _percent(total.planned_gpu_hours, total.installed_gpu_hours),
        "queued": _mean_gpus(queued_on),
        "longest_queue": (gpu_count(max(queues)[0]), max(queues)[1]) if queues else None,
    }
