"""Reading a reply's envelope: its errors first, then its records, skipping any that cannot be read."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Generic, TypeVar, cast

import msgspec

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.slurm import wire
from fleet.providers.utils.text import clean

T = TypeVar("T")
U = TypeVar("U")

MAX_NOTICES = 5
NO_DATABASE = 7000
TOO_WIDE = 7007
NOTHING_FOUND = 9003
CONTROLLER_DOWN = "The Slurm controller is not answering."
TOKEN_REFUSED = "Slurm refused the token (authentication failed). It may have expired, or be another cluster's."

_CAUSE_BY_NUMBER = {
    1007: Cause.AUTH,
    5005: Cause.AUTH,
    2002: Cause.FORBIDDEN,
    2010: Cause.FORBIDDEN,
    2017: Cause.NOT_FOUND,
    7006: Cause.TOO_LARGE,  # more than slurmdbd can send
}
# Slurm's own numbers below 2000 and from 5000 to 7999 are failures of communication: nothing was decided.
_REFUSALS = (range(2000, 3000), range(9000, 10000))
# slurmrestd asks slurmdbd only to put names to ids in these. If that fails it answers 500, with every record.
_FROM_CONTROLLER = (wire.Job, wire.Node, wire.Partition, wire.Reservation)


class Unspecified(ProviderError):
    """Up to 23.02, a refused token and a controller that is down get the very same answer."""

    def __init__(self) -> None:
        both = "either the token was refused (authentication failed), or the controller is not answering"
        super().__init__(Cause.SERVER, f"Slurm answered 'Unspecified error': {both}.")


class NoDatabase(ProviderError):
    """From 24.11 at the latest, a refused token and a slurmdbd that is down get the very same answer."""


class TooWide(ProviderError):
    def __init__(self) -> None:
        refusal = "Slurm's accounting refuses even short periods. Raise MaxQueryTimeRange in slurmdbd.conf."
        super().__init__(Cause.REFUSED, refusal)


@dataclass
class Records(Generic[T]):
    items: list[T] = field(default_factory=list)
    release: str = ""
    cluster: str = ""
    unreadable: set[str] = field(default_factory=set)
    complete: bool = True
    notices: list[str] = field(default_factory=list)

    def skip(self, identity: object, problem: object) -> None:
        if isinstance(identity, int | str):
            self.unreadable.add(str(identity))
        else:
            self.complete = False
        if len(self.notices) < MAX_NOTICES:
            which = f"record {identity}" if isinstance(identity, int | str) else "a record with no id"
            self.notices.append(clean(f"Skipped {which}: {problem}"))

    def convert(self, read: Callable[[T], U], identify: Callable[[T], object]) -> list[U]:
        converted = []
        for item in self.items:
            try:
                converted.append(read(item))
            except ValueError as problem:
                self.skip(identify(item), problem)
        return converted

    def all_or_fail(self, what: str) -> list[T]:
        """For records that say what is *not* allowed, where skipping one would give a wrong answer."""
        if self.notices:
            raise ProviderError(Cause.BAD_REPLY, f"Cannot read Slurm's {what}. {self.notices[0]}")
        return self.items


class _Identity(wire.Wire):
    job_id: Any = None
    name: Any = None


@cache
def _decoder(key: str, record: Any) -> "msgspec.json.Decoder[Any]":
    fields: list[Any] = [("meta", Any, None), ("errors", list[dict[str, Any]] | None, None)]
    fields.append(("records", list[record] | None, msgspec.field(default=None, name=key)))
    return msgspec.json.Decoder(msgspec.defstruct("Envelope", fields))


@cache
def _list_decoder(record: Any) -> "msgspec.json.Decoder[Any]":
    return msgspec.json.Decoder(list[record])


def add_records(records: Records[T], key: str, record: type[T], piece: bytes) -> bool:
    """From a bare list. False if it is not JSON."""
    try:
        records.items += _list_decoder(cast(Any, record)).decode(piece)
    except (ValueError, RecursionError):
        try:
            raws = _decode_loosely(piece, _list_decoder(msgspec.Raw))
        except (ValueError, RecursionError):
            return False
        _add_one_by_one(records, key, record, raws)
    return True


def _add_one_by_one(records: Records[T], key: str, record: type[T], raws: list[msgspec.Raw]) -> None:
    for raw in raws:
        try:
            records.items.append(msgspec.json.decode(raw, type=record))
        except msgspec.ValidationError as problem:
            records.skip(_identify(raw, key), problem)


def read_records(
    body: bytes | bytearray, key: str, record: type[T], status: int = 200, skimmed: Records[T] | None = None
) -> Records[T]:
    records: Records[T] = skimmed or Records()
    try:
        envelope = _decoder(key, cast(Any, record)).decode(body)
        records.items += envelope.records or []
    except (ValueError, RecursionError):
        try:
            envelope = _decode_loosely(body, _decoder(key, msgspec.Raw))
        except (ValueError, RecursionError):
            raise not_json(body, status) from None
        _add_one_by_one(records, key, record, envelope.records or [])
    errors = envelope.errors or []
    fatal = [error for error in errors if _code(error) != NOTHING_FOUND]
    if record in _FROM_CONTROLLER and (records.items or records.notices):
        fatal = [error for error in fatal if not str(error.get("source")).startswith("slurmdb_")]
    raise_errors(fatal, status if not errors else None)
    if envelope.records is None and not errors:
        raise ProviderError(Cause.BAD_REPLY, f"The reply has no '{key}' list. Is this really Slurm?")
    meta = envelope.meta if isinstance(envelope.meta, dict) else {}
    about = meta.get("slurm") or meta.get("Slurm")
    if isinstance(about, dict):
        records.release = clean(str(about.get("release") or ""), 40)
        records.cluster = clean(str(about.get("cluster") or ""), 80)
    return records


def read_object(body: bytes | bytearray, key: str, shape: type[T], status: int) -> T:
    """For the one route whose answer is an object, not a list."""
    read_answer(body, status)
    try:
        # Up to v0.0.41, an infinite fair-share level is a bare Infinity.
        parts = _decode_loosely(body, msgspec.json.Decoder(dict[str, msgspec.Raw]))
        return msgspec.json.decode(parts[key], type=shape)
    except (ValueError, KeyError):
        raise ProviderError(Cause.BAD_REPLY, f"Cannot read Slurm's {key}.") from None


def read_answer(body: bytes | bytearray, status: int, harmless: int = 0) -> str:
    """The reply to an action. Later versions put each job's own result in `status` or `results`."""
    try:
        reply = _decode_loosely(body, msgspec.json.Decoder(dict[str, Any]))
    except (ValueError, RecursionError):
        raise not_json(body, status) from None
    errors = _tables(reply.get("errors"))
    for result in _tables(reply.get("status")) + _tables(reply.get("results")):
        error = result.get("error")
        if isinstance(error, dict) and error.get("code") not in (None, 0, harmless):
            errors.append({"error_number": error["code"], "error": error.get("string")})
        elif result.get("error_code"):
            errors.append(result)
    raise_errors(errors, status)
    warnings = [str(warning.get("description")) for warning in _tables(reply.get("warnings"))]
    return clean("; ".join([f"HTTP {status}", *warnings]), 500)


def _tables(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, list):
        return [table for item in value for table in _tables(item)]
    return [value] if isinstance(value, dict) else []


def raise_errors(errors: list[dict[str, Any]], status: int | None) -> None:
    if not errors:
        if status is not None and status >= 400:
            raise not_json(b"", status)
        return
    codes = [_code(error) for error in errors]
    parts = (str(error[key]) for error in errors[:3] for key in ("error", "description", "why") if error.get(key))
    said = clean(": ".join(dict.fromkeys(part for part in parts if part != "No error")), 300).rstrip(".")
    cause = next((_CAUSE_BY_NUMBER[code] for code in codes if code in _CAUSE_BY_NUMBER), None)
    if cause is Cause.AUTH:
        raise ProviderError(cause, TOKEN_REFUSED)
    if cause is Cause.FORBIDDEN:
        raise ProviderError(cause, f"gpudeck's Slurm user lacks the right to do this. Slurm says: {said}.")
    if "Unspecified error" in said and not any(code > 0 for code in codes):
        raise Unspecified
    if TOO_WIDE in codes:
        raise TooWide
    if NO_DATABASE in codes:
        raise NoDatabase(Cause.SERVER, f"Slurm's accounting is not answering. Slurm says: {said}.")
    refused = any(code in span for code in codes for span in _REFUSALS)
    raise ProviderError(cause or (Cause.REFUSED if refused else Cause.SERVER), f"Slurm says: {said or 'error'}.")


def not_json(body: bytes | bytearray, status: int) -> ProviderError:
    if status in (401, 511) or b"Authentication" in body[:40]:
        return ProviderError(Cause.AUTH, TOKEN_REFUSED)
    if status == 403:
        return ProviderError(Cause.FORBIDDEN, "The server denies gpudeck the right to this (HTTP 403).")
    if status in (404, 405):
        return ProviderError(Cause.NOT_OFFERED, f"slurmrestd does not offer this (HTTP {status}).")
    if status in (502, 504):
        return ProviderError(Cause.SERVER, f"The Slurm controller is not answering (HTTP {status}).")
    if status >= 400:
        return ProviderError(Cause.SERVER if status >= 500 else Cause.REFUSED, f"The server answered HTTP {status}.")
    what = (
        "a web page" if body[:200].lstrip().startswith(b"<") else "cut off or unexpected: not the JSON that Slurm sends"
    )
    return ProviderError(Cause.BAD_REPLY, f"The reply is {what}.")


def _code(error: dict[str, Any]) -> int:
    return next((error[key] for key in ("error_number", "error_code", "errno") if isinstance(error.get(key), int)), 0)


def _decode_loosely(body: bytes | bytearray, decoder: "msgspec.json.Decoder[Any]") -> Any:
    try:
        body.decode()
        return decoder.decode(body)
    except ValueError:
        # One job's invalid UTF-8, raw control character or NaN must not cost the whole listing.
        tree = json.loads(body.decode(errors="replace"), strict=False, parse_constant=lambda _: None)
        return decoder.decode(json.dumps(tree, ensure_ascii=False).encode(errors="replace"))


def _identify(raw: msgspec.Raw, key: str) -> object:
    try:
        identity = msgspec.json.decode(raw, type=_Identity)
    except msgspec.ValidationError:
        return None
    if key != "jobs":
        return identity.name
    return identity.job_id if str(identity.job_id).isdigit() else None
