"""Writing the audit log. Call `record` or `changing` in the transaction that makes the change.

Who made a change, and through what, is not passed down to here: in a request it is whoever signed in, and anywhere
else whoever ran the command, unless `acting_as` says otherwise.
"""

import os
import pwd
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple, TypeVar

from django.db import models, transaction
from django.utils import timezone

from fleet.models import AuditEntry, Provider
from fleet.providers.utils.text import clean

M = TypeVar("M", bound=models.Model)
Values = Mapping[str, Any]

MAX_TEXT = 500
MAX_ITEMS = 30


class Author(NamedTuple):
    name: str
    source: str  # web, admin, api, cli or sso
    user_id: int | None = None


@dataclass(frozen=True)
class Secret:
    """A value of which the log says only that it was set, replaced or removed."""

    value: Any = field(repr=False)


def _shell_user() -> Author:
    name = f"uid {os.getuid()}"
    with suppress(KeyError):  # a container's user often has no name
        name = pwd.getpwuid(os.getuid()).pw_name
    return Author(os.environ.get("SUDO_USER") or name, "cli")


_author: ContextVar[Callable[[], Author]] = ContextVar("author", default=_shell_user)


@contextmanager
def acting_as(author: Author | Callable[[], Author]) -> Iterator[None]:
    """If `author` is a function, it is called only when there is something to record."""
    token = _author.set(author if callable(author) else lambda: author)
    try:
        yield
    finally:
        _author.reset(token)


def record(
    verb: str,
    target_type: str,
    target: object,
    before: Values | None = None,
    after: Values | None = None,
    *,
    label: str = "",
    provider_id: int | None = None,
    concerns: int | None = None,
    reason: str = "",
) -> None:
    """`target` is a row or a name. Only the values that differ are kept, and if they are all alike nothing is."""
    changes = _differences(before or {}, after or {})
    if before and after and not changes:
        return
    author, pk = _author.get()(), getattr(target, "pk", None)
    AuditEntry.objects.create(
        user_id=author.user_id,
        actor=clean(author.name, 150),
        source=author.source,
        verb=verb,
        target_type=target_type,
        target_id=pk if isinstance(pk, int) else None,
        target_label=clean(label or getattr(target, "audit_label", "") or str(target)),
        provider_id=provider_id or (pk if isinstance(target, Provider) else getattr(target, "provider_id", None)),
        concerns_id=concerns,
        changes=changes,
        reason=clean(reason, MAX_TEXT),
    )


@contextmanager
def changing(
    target_type: str, row: M, describe: Callable[[M], Values], verb: str = "", *, concerns: int | None = None
) -> Iterator[None]:
    """A transaction in which `row` is added, changed or removed. `describe` gives the values to record of it.

    They are read from the database on both sides, since a form has changed `row` by the time it is valid.
    """
    with transaction.atomic():
        old = _stored(row)
        before = describe(old) if old else None
        yield
        if new := _stored(row):
            verb = verb or ("change" if old else "add")
            record(verb, target_type, new, before, describe(new), concerns=concerns)
        elif old:
            record(verb or "remove", target_type, old, before, concerns=concerns)


def values_of(row: models.Model, names: Iterable[str]) -> dict[str, Any]:
    """Those fields, under the names that forms give them."""
    fields: list[Any] = [row._meta.get_field(name) for name in names]
    return {str(item.verbose_name): getattr(row, item.name) for item in fields}


def _stored(row: M) -> M | None:
    return type(row)._default_manager.select_for_update(no_key=True).filter(pk=row.pk).first()


def _differences(before: Values, after: Values) -> list[list[Any]]:
    found = []
    for name in {**before, **after}:
        old, new = _or_none(before.get(name)), _or_none(after.get(name))
        if old == new:
            continue
        if isinstance(old, Secret) or isinstance(new, Secret):
            old, new = old and "(hidden)", new and ("(replaced)" if old else "(hidden)")
        elif isinstance(old, list) and isinstance(new, list) and max(len(old), len(new)) > MAX_ITEMS:
            old, new = _without_common(old, new), _without_common(new, old)
        found.append([name, _storable(old), _storable(new)])
    return found


def _or_none(value: Any) -> Any:
    if isinstance(value, models.Manager):
        value = sorted(map(str, value.all()))
    return None if (value.value if isinstance(value, Secret) else value) in (None, "", [], {}) else value


def _without_common(items: list[Any], others: list[Any]) -> list[Any]:
    """Otherwise the one address that changed among thousands would be cut off."""
    common = set(map(str, others))
    own = [item for item in items if str(item) not in common]
    return [f"({len(items) - len(own):,} unchanged)", *own]


def _storable(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, list):
        more = [f"({len(value) - MAX_ITEMS:,} more)"] if len(value) > MAX_ITEMS else []
        return [*map(_storable, value[:MAX_ITEMS]), *more]
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, datetime):
        return timezone.localtime(value).isoformat(" ", "minutes")
    return clean(str(value), MAX_TEXT)
