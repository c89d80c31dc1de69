"""Monthly statements. An adjustment is whatever the ledger now says of a closed month, less what was billed for it.

Lines go by the providers' names for projects, so nothing that an admin says of a project can cause an adjustment, or
send one elsewhere than the month that it corrects.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import ROUND_HALF_UP, Decimal
from functools import cache
from itertools import groupby
from operator import add
from typing import Any

import msgspec
from django.conf import settings
from django.db import IntegrityError, transaction
from django.db.models import Q, QuerySet, TextField
from django.db.models.functions import Cast
from django.utils import timezone

from fleet import audit, catalog
from fleet.actions.targets import Forbidden, Refusal
from fleet.batches import delete_in_steps, give_way, in_batches
from fleet.db import CHUNK, chunks
from fleet.permissions import Actor, Role
from fleet.projects import Project, Tree, project_tree
from jobs.permissions import EVERYONE, OTHERS, Visibility
from jobs.usage.lines import Line
from jobs.usage.models import ItemBatch, LineShare, Statement, StatementLine
from jobs.usage.reports import billed_by_month, caught_up, itemised, report
from jobs.usage.selections import AS_BILLED, Selection, keys_within

KEPT = timedelta(days=3653)  # a little less than the ledger, whose pruning must never read as a refund
HOUR_STEP, CENT, NOISE = Decimal("0.0001"), Decimal("0.01"), 1e-5
NOT_BILLED = ("suspended_gpu_hours", "uncertain_gpu_hours", "unknown_size_hours")
FIGURES = ("gpu_hours", "cost", *NOT_BILLED)

Keys = frozenset[str] | None  # the providers' names for projects, casefolded. None is all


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


@dataclass(frozen=True)
class Subject:
    """Whose statement it is. By default it is the whole site's. Case does not matter."""

    project: str | None = None  # a provider's name. Empty is the jobs with no project
    tree: str = ""  # a project, with all that rolls up into it
    cost_centre: str | None = None  # empty is the lines with none

    @property
    def keys(self) -> Keys:
        """Of the lines that it can have for a draft's own month."""
        if self.project is not None:
            return frozenset([self.project.casefold()])
        if project := project_tree().get(self.tree):
            return frozenset(keys_within(project))
        return frozenset([self.tree.casefold()]) if self.tree else None

    def chosen(self, lines: Sequence[Any]) -> list[Any]:
        """Of one statement. It rolls up as projects stood at its closing, or as they stand if that was not kept."""
        if self.tree:
            tree = project_tree()
            within = [{name.casefold() for name in place_of(line, tree)} for line in lines]
            key = self.tree.casefold()
            if not any(key in keys for keys in within) and (project := tree.get(key)):
                key = project.key  # it is a joined name
            lines = [line for line, keys in zip(lines, within, strict=True) if key in keys]
        for name in ("project", "cost_centre"):
            if (wanted := getattr(self, name)) is not None:
                lines = [line for line in lines if getattr(line, name).casefold() == wanted.casefold()]
        return list(lines)


SITE = Subject()


def place_of(line: StatementLine, tree: Tree) -> list[str]:
    """The projects that it rolls up into, from its own upwards."""
    return _place(line.project, line.within, tree)


def _place(name: str, within: list[str] | None, tree: Tree) -> list[str]:
    if within is not None:
        return list(within)
    project = tree.get(name)
    return [item.name for item in project.line()] if project else [name] * bool(name)


def month_after(month: date) -> date:
    return (month.replace(day=1) + timedelta(days=31)).replace(day=1)


def open_month() -> date:
    """The one draft that shows adjustments: this month, unless a change of time zone has led back into a closed one."""
    return max([timezone.localdate().replace(day=1), *map(month_after, _closed())])


def lines_of(month: date, visibility: Visibility = EVERYONE, subject: Subject = SITE) -> list[StatementLine]:
    return lines_in([month], visibility, subject)[month]


def lines_by_month(
    project: Project, months: Iterable[date], visibility: Visibility = EVERYONE
) -> dict[date, list[StatementLine]]:
    """The lines of all that rolls up into the project."""
    return lines_in(list(months), visibility, Subject(tree=project.key))


def lines_in(months: Sequence[date], visibility: Visibility, subject: Subject) -> dict[date, list[StatementLine]]:
    """Under privacy, a line that the viewer sees all of is the admin's. Of any other, they get their part."""
    closed = dict(Statement.objects.filter(month__in=months).values_list("pk", "month"))
    found = {closed[pk]: lines for pk, lines in _frozen(closed, visibility, subject).items()}
    if drafts := [month for month in months if month not in found]:
        keys, current = subject.keys, open_month()
        with caught_up():
            for month, items in _ledger(drafts, keys, visibility).items():
                left = _have_left(subject, month) if month == current else frozenset()
                waiting = _waiting(month, keys and keys | left, visibility) if month == current else []
                found[month] = lines = subject.chosen(_placed(_lines(items), waiting))
                if left and _gets_rest(visibility, subject):
                    whole = subject.chosen(_placed([], _adjustments(month, left)))
                    lines += _rest(whole, [line for line in lines if line.project.casefold() in left])
    return {month: found[month] for month in months}


def lines_to_close(month: date) -> list[StatementLine]:
    """What closing would freeze: the month's own lines, and the adjustments of all earlier months."""
    return _placed(_lines(_totals(month)), _adjustments(month))


def items_of(month: date, visibility: Visibility = EVERYONE, subject: Subject = SITE) -> Iterator[Item]:
    keys, closed = subject.keys, Statement.objects.filter(month=month).exists()
    chosen = None
    if subject.tree or subject.cost_centre is not None or (closed and visibility.private):
        chosen = {(line.project.casefold(), line.month) for line in lines_of(month, visibility, subject)}
        keys = frozenset(key for key, _ in chosen)
    if closed:
        items = _unpacked(ItemBatch.objects.filter(statement__month=month), keys, visibility)
    else:
        waiting = _waiting(month, keys, visibility) if month == open_month() else []
        items = _draft_items(month, waiting, keys, visibility)
    return items if chosen is None else (item for item in items if (item.project.casefold(), item.month) in chosen)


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
        shares: dict[tuple[Any, ...], list[float]] = {}
        items = _draft_items(month, [line for line in lines if line.month < month], None, EVERYONE)
        batches = list(_packed(_summing(items, shares)))
        if [*map(_figures, lines)] != [*map(_figures, lines_to_close(month))]:
            continue
        about = {"time_zone": settings.TIME_ZONE, "closed_at": timezone.now(), "closed_by": actor.name}
        statement = Statement.objects.create(month=month, number=number, unfinished=True, **about)
        try:
            return _store(statement, lines, batches, [_share(*item) for item in shares.items()])
        except Exception as error:
            for model in (ItemBatch, LineShare):
                delete_in_steps(model.objects.filter(statement=statement, statement__unfinished=True))
            Statement._base_manager.filter(pk=statement.pk, unfinished=True).delete()
            if not isinstance(error, IntegrityError):  # that one says that a month was closed meanwhile
                raise
    raise Refusal(f"The usage up to {month:%B %Y} is still changing, as during an import of history. Try again later.")


def _store(
    statement: Statement, lines: list[StatementLine], batches: list[ItemBatch], shares: list[LineShare]
) -> Statement:
    """The items can be 100 MB, so they go first, in short transactions. Only the last one closes the month."""
    rows: list[StatementLine | ItemBatch | LineShare] = [*lines, *batches, *shares]
    for row in rows:
        row.statement = statement
    in_batches(batches, lambda some: ItemBatch.objects.bulk_create(some, batch_size=20), first=20)
    in_batches(shares, lambda some: LineShare.objects.bulk_create(some, batch_size=CHUNK))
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
    old = Q(statement__month__lt=timezone.localdate() - KEPT - timedelta(days=31))
    expired = (old, Q(statement__in=abandoned))
    return [*(model.objects.filter(some) for model in (ItemBatch, LineShare) for some in expired), abandoned]


def _closed() -> list[date]:
    return list(Statement.objects.values_list("month", flat=True))


def _key(row: Item | StatementLine) -> tuple[str, int, bool, str]:
    """Which line it belongs to. Lines sort by it: by project, the latest month first, and no price last."""
    return row.project.casefold(), -row.month.toordinal(), not row.currency, row.currency


def _figures(line: StatementLine) -> tuple[object, ...]:
    return _key(line), line.gpu_hours, line.cost, line.within, line.cost_centre


def rounded(value: float, step: Decimal) -> Decimal:
    return Decimal(f"{value:.9f}").quantize(step, ROUND_HALF_UP) + 0  # adding 0 drops the sign of -0


def _selection(first: date, last: date, keys: Keys = None) -> Selection:
    return Selection(first, month_after(last) - timedelta(days=1), project_keys=keys)


def _by_currency(month: date, project: str, line: Line, *about: Any) -> Iterator[Item]:
    not_billed = [getattr(line, name) for name in NOT_BILLED]
    for currency in sorted({*line.billed, *line.cost}, key=lambda name: (not name, name)) or [""]:
        hours, cost = line.billed.get(currency, 0), line.cost.get(currency, 0)
        if hours or cost or any(not_billed):
            yield Item(month, project, currency, hours, cost, not_billed, *about)
            not_billed = [0, 0, 0]


def _totals(month: date) -> list[Item]:
    lines = report(_selection(month, month), AS_BILLED).lines[AS_BILLED]
    return [item for line in lines for item in _by_currency(month, line.key, line)]


def _ledger(months: Sequence[date], keys: Keys, visibility: Visibility = EVERYONE) -> dict[date, list[Item]]:
    """The totals of these months. They are read a year at a time, since a site has many rows in each."""
    if len(months) == 1 and keys is None and not visibility.private:
        return {months[0]: _totals(months[0])}
    found: dict[date, list[Item]] = {month: [] for month in months}
    for year in {month.year for month in months}:
        some = [month for month in months if month.year == year]
        for month, line in billed_by_month(_selection(min(some), max(some), keys), visibility):
            found.get(month, []).extend(_by_currency(month, line.key, line))
    return found


def _placed(own: list[StatementLine], adjustments: list[StatementLine]) -> list[StatementLine]:
    """Gives a draft's lines their projects and cost centres: those that were billed for their month, or today's."""
    tree, lines, billed = project_tree(), [*own, *adjustments], {}
    if adjustments:
        stored = StatementLine.objects.filter(month__in={line.month for line in adjustments}, within__isnull=False)
        stored = _named(stored, {line.project.casefold() for line in adjustments})
        rows = stored.values_list("project", "month", "within", "cost_centre")
        billed = {(name.casefold(), month): (within, centre) for name, month, within, centre in rows}
    for line in lines:
        today = place_of(line, tree), project.cost_centre if (project := tree.get(line.project)) else ""
        line.within, line.cost_centre = billed.get((line.project.casefold(), line.month), today)
    return sorted(lines, key=_key)


def _have_left(subject: Subject, before: date) -> frozenset[str]:
    """The casefolded names that rolled up into its project in a closed month, and no longer do."""
    if not subject.tree or subject.project is not None:
        return frozenset()
    stored = StatementLine.objects.filter(month__in=_adjustable(before), within__isnull=False)
    return frozenset(map(str.casefold, _billed_within(stored, subject.tree))).difference(subject.keys or ())


def _billed_within(lines: QuerySet[StatementLine], name: str) -> set[str]:
    """The names that roll up, in any of these lines, into that name or the project that it is joined to."""
    tree = project_tree()
    wanted = {name.casefold(), *([project.key] if (project := tree.get(name)) else ())}
    rows = lines.values_list("project", Cast("within", TextField())).distinct()  # JSON is far slower to compare
    places = ((its, _place(its, text and msgspec.json.decode(text), tree)) for its, text in rows)
    return {its for its, place in places if not wanted.isdisjoint(map(str.casefold, place))}


def _grouped(rows: Iterable[Any]) -> dict[object, list[Any]]:
    found = defaultdict(list)
    for row in rows:
        found[_key(row)].append(row)
    return {key: found[key] for key in sorted(found)}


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


def _adjustable(before: date) -> list[date]:
    return [month for month in _closed() if timezone.localdate() - KEPT <= month < before]


def _adjustments(before: date, keys: Keys = None) -> list[StatementLine]:
    def change(now: float, billed: Decimal, step: Decimal) -> Decimal:
        """Zero while what was billed is still a fair rounding, so that noise around half a cent moves nothing."""
        return 0 * step if abs(now - float(billed)) <= float(step) / 2 + NOISE else rounded(now, step) - billed

    found, months = [], _adjustable(before)
    stored = _named(StatementLine.objects.filter(month__in=months), keys).order_by("pk")
    billed = _grouped(stored.values_list("month", "project", "currency", "gpu_hours", "cost", named=True))
    ledger = _grouped(item for items in _ledger(months, keys).values() for item in items)
    for key in {*billed, *ledger}:
        old, new = billed.get(key, []), ledger.get(key, [])
        hours = change(sum(i.gpu_hours for i in new), sum((i.gpu_hours for i in old), Decimal()), HOUR_STEP)
        cost = change(sum(i.cost for i in new), sum((i.cost for i in old), Decimal()), CENT)
        if hours or cost:
            names = {name: getattr((old or new)[0], name) for name in ("month", "project", "currency")}
            found.append(StatementLine(gpu_hours=hours, cost=cost, **names))
    return found


def _named(lines: QuerySet[StatementLine], keys: Collection[str] | None) -> QuerySet[StatementLine]:
    """The databases do not fold case as Python does."""
    if keys is None:
        return lines
    names = lines.values_list("project", flat=True).distinct()
    return lines.filter(project__among={name for name in names if name.casefold() in keys})


# The part that a viewer sees under privacy.


def _led_keys(visibility: Visibility) -> set[str]:
    return {name.casefold() for _, name in visibility.led} | visibility.named


def _of_own_names(visibility: Visibility) -> QuerySet[LineShare]:
    return LineShare.objects.filter(owner__in={name for _, name in visibility.own or ()})


def _shows(visibility: Visibility, item: Item) -> bool:
    return visibility.shows(item.provider_id, item.owner, item.project)


def _read_shares(shares: QuerySet[LineShare]) -> Iterator[tuple[int, Item]]:
    """Each with its statement's id."""
    rows = shares.values_list("statement", "provider_id", "owner", "month", "project", "currency", *FIGURES)
    for pk, provider_id, owner, month, project, currency, hours, cost, *not_billed in rows:
        yield pk, Item(month, project, currency, hours, cost, not_billed, provider_id=provider_id, owner=owner)


def _frozen(ids: Collection[int], visibility: Visibility, subject: Subject) -> dict[int, list[StatementLine]]:
    """By the id of a closed statement."""
    stored = StatementLine.objects.filter(statement__in=list(ids))
    led, own = _led_keys(visibility), _of_own_names(visibility).filter(statement__in=list(ids))
    if subject.tree:  # a site's lines are too many to load whole
        stored = stored.filter(project__among=_billed_within(stored, subject.tree))
    elif visibility.private:
        stored = _named(stored, {*led, *own.values_list("key", flat=True).distinct()})
    else:
        stored = _named(stored, subject.keys)
    found: dict[int, list[StatementLine]] = {pk: [] for pk in ids}
    for line in stored.order_by("pk"):
        found[line.statement_id].append(line)
    found = {pk: subject.chosen(lines) for pk, lines in found.items()}
    if not visibility.private:
        return found
    keys = {line.project.casefold() for lines in found.values() for line in lines} - visibility.named
    shares: dict[tuple[int, str, date], list[Item]] = defaultdict(list)
    coordinated = LineShare.objects.filter(statement__in=list(ids), key__among=keys & led)
    for pk, item in (*_read_shares(coordinated), *_read_shares(own.filter(key__among=keys - led))):
        shares[pk, item.project.casefold(), item.month].append(item)
    for pk, lines in found.items():
        found[pk] = seen = list[StatementLine]()
        for (key, month), group in groupby(lines, lambda line: (line.project.casefold(), line.month)):
            whole, items = list(group), shares[pk, key, month]
            shown = [item for item in items if _shows(visibility, item)]
            all_of_it = key in visibility.named or (key in led and items and len(shown) == len(items))
            seen += whole if all_of_it else [_like(line, whole[0]) for line in _lines(shown)]
        if _gets_rest(visibility, subject):
            seen += _rest(lines, seen)
    return found


def _like(part: StatementLine, whole: StatementLine) -> StatementLine:
    part.within, part.cost_centre = whole.within, whole.cost_centre
    return part


def _gets_rest(visibility: Visibility, subject: Subject) -> bool:
    """Whether it is the whole statement of a project that they lead all of."""
    project = project_tree().get(subject.tree) if subject == Subject(tree=subject.tree) else None
    return project is not None and project.key in visibility.leads - visibility.partly


def _rest(lines: list[StatementLine], seen: list[StatementLine]) -> list[StatementLine]:
    """What a project was billed for names that have left it since. Its lead gets the amount, and no names."""
    rest: dict[tuple[date, str], StatementLine] = {}
    for sign, line in (*((1, line) for line in lines), *((-1, line) for line in seen)):
        if (key := (line.month, line.currency)) not in rest:
            nothing = dict.fromkeys(FIGURES, Decimal())
            rest[key] = StatementLine(month=line.month, project=OTHERS, currency=line.currency, within=[], **nothing)
        for name in FIGURES:
            setattr(rest[key], name, getattr(rest[key], name) + sign * getattr(line, name))
    return sorted((line for line in rest.values() if any(getattr(line, name) for name in FIGURES)), key=_key)


def _waiting(before: date, keys: Keys, visibility: Visibility) -> list[StatementLine]:
    """The adjustments that the viewer sees."""
    if not visibility.private:
        return _adjustments(before, keys)
    led, tree = _led_keys(visibility), project_tree()
    now = cache(lambda: [item for items in _ledger(_adjustable(before), keys, visibility).values() for item in items])
    theirs = {*led, *_of_own_names(visibility).values_list("key", flat=True).distinct()}
    if keys is None or not keys <= theirs:
        theirs.update(item.project.casefold() for item in now())
    if not (lines := _adjustments(before, frozenset(theirs if keys is None else theirs & keys))):
        return []
    shares = LineShare.objects.filter(
        statement__in=Statement.objects.all(),
        month__in={line.month for line in lines},
        key__among={line.project.casefold() for line in lines} - visibility.named,
    )
    billed, ledger, found = _grouped(item for _, item in _read_shares(shares)), _grouped(now()), []
    for line in lines:
        key, old, new = line.project.casefold(), billed.get(_key(line), []), ledger.get(_key(line), [])
        shown = [item for item in old if _shows(visibility, item)]
        project = tree.get(key)
        sources = [source for source in project.sources if source.name.casefold() == key] if project else []
        all_of_it = len(shown) == len(old) and all((it.provider_id, it.name) in visibility.led for it in sources)
        if not (key in visibility.named or (key in led and all_of_it)):
            line.gpu_hours = rounded(sum(i.gpu_hours for i in new) - sum(i.gpu_hours for i in shown), HOUR_STEP)
            line.cost = rounded(sum(i.cost for i in new) - sum(i.cost for i in shown), CENT)
        if line.gpu_hours or line.cost:
            found.append(line)
    return found


# The runs behind the lines.


def _runs(month: date, keys: Keys, visibility: Visibility) -> Iterator[Item]:
    name_of = catalog.current().label
    for run, provider, line in itemised(_selection(month, month, keys), visibility):
        about = (run.attempt, run.provider, provider, run.label, run.name, run.owner, name_of(run.model))
        yield from _by_currency(month, run.project, line, *about, run.started, run.until)


def _draft_items(month: date, adjusting: list[StatementLine], wanted: Keys, seen: Visibility) -> Iterator[Item]:
    yield from _runs(month, wanted, seen)
    keys = set(map(_key, adjusting))
    for earlier in sorted({line.month for line in adjusting}, reverse=True):
        names = frozenset(line.project.casefold() for line in adjusting if line.month == earlier)
        frozen = _unpacked(ItemBatch.objects.filter(month=earlier), names, seen)
        billed = {(_key(item), item.attempt): item for item in frozen if _key(item) in keys}  # the latest of each
        now = {(_key(item), item.attempt): item for item in _runs(earlier, names, seen) if _key(item) in keys}
        for key, item in (billed | now).items():
            old, new = (side[key].after if key in side else (0, 0) for side in (billed, now))
            hours, cost = new[0] - old[0], new[1] - old[1]
            if max(abs(hours), abs(cost)) > NOISE:
                yield msgspec.structs.replace(item, gpu_hours=hours, cost=cost, not_billed=[0, 0, 0], before=old)


def _summing(items: Iterable[Item], shares: dict[tuple[Any, ...], list[float]]) -> Iterator[Item]:
    """Passes the items on, since a month has too many to keep."""
    for item in items:
        sums = shares.setdefault((item.month, item.project, item.currency, item.provider_id, item.owner), [0] * 5)
        sums[:] = map(add, sums, (item.gpu_hours, item.cost, *item.not_billed))
        yield item


def _share(names: tuple[Any, ...], sums: list[float]) -> LineShare:
    fields = zip(("month", "project", "currency", "provider_id", "owner", *FIGURES), (*names, *sums), strict=True)
    return LineShare(key=names[1].casefold(), **dict(fields))


def _packed(items: Iterable[Item]) -> Iterator[ItemBatch]:
    for month, of_month in groupby(items, lambda item: item.month):
        for project, group in groupby(sorted(of_month, key=_key), lambda item: item.project.casefold()):
            for some in chunks(list(group)):
                yield ItemBatch(month=month, project=project, items=msgspec.msgpack.encode(some))


def _unpacked(batches: QuerySet[ItemBatch], keys: Keys, visibility: Visibility) -> Iterator[Item]:
    batches = batches.filter(statement__unfinished=False)
    batches = batches if keys is None else batches.filter(project__among=keys)
    for packed in batches.order_by("statement__number", "pk").values_list("items", flat=True):
        items = msgspec.msgpack.decode(packed, type=list[Item])
        yield from (item for item in items if _shows(visibility, item))
