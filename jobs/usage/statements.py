"""Monthly statements. An adjustment is whatever the ledger now says of a closed month, less what was billed for it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import date, timedelta
from decimal import ROUND_HALF_UP, Decimal
from itertools import groupby
from typing import Any

import msgspec
from django.conf import settings
from django.db import IntegrityError, transaction
from django.db.models import QuerySet
from django.utils import timezone

from fleet import audit, catalog
from fleet.actions.targets import Forbidden, Refusal
from fleet.batches import delete_in_steps, give_way, in_batches
from fleet.db import CHUNK, chunks
from fleet.permissions import Actor, Role
from fleet.projects import Project
from jobs.permissions import EVERYONE, Visibility
from jobs.usage.models import ItemBatch, Statement, StatementLine
from jobs.usage.reports import AS_BILLED, Line, Selection, itemised, keys_within, report

KEPT = timedelta(days=3653)  # a little less than the ledger, whose pruning must never read as a refund
HOUR_STEP, CENT, NOISE = Decimal("0.0001"), Decimal("0.01"), 1e-5
NOT_BILLED = ("suspended_gpu_hours", "uncertain_gpu_hours", "unknown_size_hours")


class Item(msgspec.Struct, array_like=True, gc=False):
    """One run's part of a line, not rounded to cents. Stored by position: add fields at the end, with defaults."""

    month: date
    project: str
    currency: str
    gpu_hours: float  # in an adjustment, the change
    cost: float
    not_billed: list[float]  # in the order of NOT_BILLED
    attempt: int = 0
    provider_id: int = 0
    provider: str = ""
    job: str = ""
    name: str = ""
    owner: str = ""
    model: str = ""
    started: int | None = None  # epoch milliseconds
    until: int | None = None
    before: tuple[float, float] = (0, 0)  # the hours and cost that earlier statements billed

    @property
    def after(self) -> tuple[float, float]:
        return round(self.before[0] + self.gpu_hours, 9), round(self.before[1] + self.cost, 9)


def month_after(month: date) -> date:
    return (month.replace(day=1) + timedelta(days=31)).replace(day=1)


def open_month() -> date:
    """The one draft that shows adjustments: this month, unless a change of time zone has led back into a closed one."""
    return max([timezone.localdate().replace(day=1), *map(month_after, _closed())])


def lines_of(month: date, visibility: Visibility = EVERYONE) -> list[StatementLine]:
    """Someone who does not see everyone gets the sums of their own runs."""
    if visibility.own is not None:
        return _lines(items_of(month, visibility=visibility))
    if statement := Statement.objects.filter(month=month).first():
        return list(statement.lines.order_by("pk"))
    return lines_to_close(month) if month == open_month() else _lines(_totals(month))


def lines_by_month(
    project: Project, months: Iterable[date], visibility: Visibility = EVERYONE
) -> dict[date, list[StatementLine]]:
    """The lines of all that rolls up into the project."""
    keys = keys_within(project)
    return {month: [it for it in lines_of(month, visibility) if it.project.casefold() in keys] for month in months}


def lines_to_close(month: date) -> list[StatementLine]:
    """What closing would freeze: the month's own lines, and the adjustments of all earlier months."""
    return sorted([*_lines(_totals(month)), *_adjustments(month)], key=_key)


def items_of(month: date, project: str | None = None, visibility: Visibility = EVERYONE) -> Iterator[Item]:
    if Statement.objects.filter(month=month).exists():
        return _unpacked(ItemBatch.objects.filter(statement__month=month), project, visibility)
    return _draft_items(month, _adjustments(month) if month == open_month() else [], project, visibility)


def check_closable(month: date, actor: Actor) -> None:
    if actor.role is not Role.ADMIN:
        raise Forbidden("Only admins can close a month.")
    if month in _closed():
        raise Refusal(f"{month:%B %Y} is already closed.")
    if timezone.localdate() < month_after(month):
        raise Refusal(f"{month:%B %Y} has not ended. It can be closed from {month_after(month)} on.")


def close(month: date, actor: Actor) -> Statement:
    """The ledger is read outside the transaction. If the lines moved while their runs were read, it starts again."""
    for _ in range(3):
        check_closable(month, actor)
        number, lines = Statement.objects.count() + 1, lines_to_close(month)
        batches = list(_packed(_draft_items(month, [line for line in lines if line.month < month], None, EVERYONE)))
        if [*map(_figures, lines)] != [*map(_figures, lines_to_close(month))]:
            continue
        about = {"time_zone": settings.TIME_ZONE, "closed_at": timezone.now(), "closed_by": actor.name}
        statement = Statement.objects.create(month=month, number=number, unfinished=True, **about)
        try:
            return _store(statement, lines, batches)
        except Exception as error:
            delete_in_steps(ItemBatch.objects.filter(statement=statement, statement__unfinished=True))
            Statement._base_manager.filter(pk=statement.pk, unfinished=True).delete()
            if not isinstance(error, IntegrityError):  # that one says that a month was closed meanwhile
                raise
    raise Refusal(f"The usage up to {month:%B %Y} is still changing, as during an import of history. Try again later.")


def _store(statement: Statement, lines: list[StatementLine], batches: list[ItemBatch]) -> Statement:
    """The items can be 100 MB, so they go first, in short transactions. Only the last one closes the month."""
    rows: list[StatementLine | ItemBatch] = [*lines, *batches]
    for row in rows:
        row.statement = statement
    in_batches(batches, lambda some: ItemBatch.objects.bulk_create(some, batch_size=20), first=20)
    give_way()
    with transaction.atomic():
        statement.unfinished = False
        statement.save(update_fields=["unfinished"])
        StatementLine.objects.bulk_create(lines, batch_size=CHUNK)
        billed = {"cost": [f"{cost:,} {currency}" for currency, cost in cost_of(lines).items()]}
        audit.record("close", "statement", statement, after=billed, label=f"{statement.month:%B %Y}")
    return statement


def cost_of(lines: Iterable[StatementLine]) -> dict[str, Decimal]:
    costs: dict[str, Decimal] = defaultdict(Decimal)
    for line in lines:
        costs[line.currency] += line.cost
    return {currency: cost for currency, cost in sorted(costs.items()) if currency or cost}


def expired_statement_rows() -> list[QuerySet[Any]]:
    """The items of old months, and all that a closing left when it died."""
    abandoned = Statement._base_manager.filter(unfinished=True, closed_at__lt=timezone.now() - timedelta(days=1))
    old = ItemBatch.objects.filter(statement__month__lt=timezone.localdate() - KEPT - timedelta(days=31))
    return [old, ItemBatch.objects.filter(statement__in=abandoned), abandoned]


def _closed() -> list[date]:
    return list(Statement.objects.values_list("month", flat=True))


def _key(row: Item | StatementLine) -> tuple[str, int, bool, str]:
    """Which line it belongs to. Lines sort by it: by project, the latest month first, and no price last."""
    return row.project.casefold(), -row.month.toordinal(), not row.currency, row.currency


def _figures(line: StatementLine) -> tuple[object, ...]:
    return _key(line), line.gpu_hours, line.cost


def rounded(value: float, step: Decimal) -> Decimal:
    return Decimal(f"{value:.9f}").quantize(step, ROUND_HALF_UP) + 0  # adding 0 drops the sign of -0


def _selection(month: date, project: str | None = None) -> Selection:
    keys = None if project is None else frozenset([project.casefold()])
    return Selection(month, month_after(month) - timedelta(days=1), project_keys=keys)


def _by_currency(month: date, project: str, line: Line, *about: Any) -> Iterator[Item]:
    not_billed = [getattr(line, name) for name in NOT_BILLED]
    for currency in sorted({*line.billed, *line.cost}, key=lambda name: (not name, name)) or [""]:
        hours, cost = line.billed.get(currency, 0), line.cost.get(currency, 0)
        if hours or cost or any(not_billed):
            yield Item(month, project, currency, hours, cost, not_billed, *about)
            not_billed = [0, 0, 0]


def _totals(month: date) -> list[Item]:
    lines = report(_selection(month), AS_BILLED).lines[AS_BILLED]
    return [item for line in lines for item in _by_currency(month, line.key, line)]


def _grouped(rows: Iterable[Item | StatementLine]) -> dict[object, list[Any]]:
    return {key: list(group) for key, group in groupby(sorted(rows, key=_key), _key)}


def _lines(items: Iterable[Item]) -> list[StatementLine]:
    lines = []
    for group in _grouped(items).values():
        line = StatementLine(month=group[0].month, project=group[0].project, currency=group[0].currency)
        line.cost = rounded(sum(item.cost for item in group), CENT)
        columns = zip(*([item.gpu_hours, *item.not_billed] for item in group), strict=True)
        for name, hours in zip(("gpu_hours", *NOT_BILLED), columns, strict=True):
            setattr(line, name, rounded(sum(hours), HOUR_STEP))
        lines.append(line)
    return lines


def _adjustments(before: date) -> list[StatementLine]:
    def change(now: float, billed: Decimal, step: Decimal) -> Decimal:
        """Zero while what was billed is still a fair rounding, so that noise around half a cent moves nothing."""
        return 0 * step if abs(now - float(billed)) <= float(step) / 2 + NOISE else rounded(now, step) - billed

    found = []
    for month in (month for month in _closed() if timezone.localdate() - KEPT <= month < before):
        billed, ledger = _grouped(StatementLine.objects.filter(month=month)), _grouped(_totals(month))
        for key in {*billed, *ledger}:
            old, new = billed.get(key, []), ledger.get(key, [])
            hours = change(sum(i.gpu_hours for i in new), sum((i.gpu_hours for i in old), Decimal()), HOUR_STEP)
            cost = change(sum(i.cost for i in new), sum((i.cost for i in old), Decimal()), CENT)
            if hours or cost:
                names = {name: getattr((old or new)[0], name) for name in ("project", "currency")}
                found.append(StatementLine(month=month, gpu_hours=hours, cost=cost, **names))
    return found


def _runs(month: date, project: str | None, visibility: Visibility) -> Iterator[Item]:
    name_of = catalog.current().label
    for run, provider, line in itemised(_selection(month, project), visibility):
        if project is None or run.project.casefold() == project.casefold():
            about = (run.attempt, run.provider, provider, run.label, run.name, run.owner, name_of(run.model))
            yield from _by_currency(month, run.project, line, *about, run.started, run.until)


def _draft_items(month: date, adjusting: list[StatementLine], project: str | None, seen: Visibility) -> Iterator[Item]:
    yield from _runs(month, project, seen)
    keys = {_key(line) for line in adjusting if project is None or line.project.casefold() == project.casefold()}
    for earlier in sorted({line.month for line in adjusting if _key(line) in keys}, reverse=True):
        frozen = _unpacked(ItemBatch.objects.filter(month=earlier), project, seen)
        billed = {(_key(item), item.attempt): item for item in frozen if _key(item) in keys}  # the latest of each
        now = {(_key(item), item.attempt): item for item in _runs(earlier, project, seen) if _key(item) in keys}
        for key, item in (billed | now).items():
            old, new = (side[key].after if key in side else (0, 0) for side in (billed, now))
            hours, cost = new[0] - old[0], new[1] - old[1]
            if max(abs(hours), abs(cost)) > NOISE:
                yield msgspec.structs.replace(item, gpu_hours=hours, cost=cost, not_billed=[0, 0, 0], before=old)


def _packed(items: Iterable[Item]) -> Iterator[ItemBatch]:
    for month, of_month in groupby(items, lambda item: item.month):
        for project, group in groupby(sorted(of_month, key=_key), lambda item: item.project.casefold()):
            for some in chunks(list(group)):
                yield ItemBatch(month=month, project=project, items=msgspec.msgpack.encode(some))


def _unpacked(batches: QuerySet[ItemBatch], project: str | None, visibility: Visibility) -> Iterator[Item]:
    batches = batches.filter(statement__unfinished=False)
    batches = batches if project is None else batches.filter(project=project.casefold())
    for packed in batches.order_by("statement__number", "pk").values_list("items", flat=True):
        items = msgspec.msgpack.decode(packed, type=list[Item])
        yield from (item for item in items if visibility.shows(item.provider_id, item.owner, item.project))
