"""Reading Slurm's JSON replies, from slurmrestd or a command: their errors and their lists of records."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any, Generic, TypeVar, cast

import msgspec

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import Records, repair_json
from fleet.providers.slurm import schemas
from fleet.providers.utils.http import MAX_REPLY_BYTES
from fleet.providers.utils.text import clean

T = TypeVar("T")
U = TypeVar("U")

BATCH_BYTES = 2**17  # no other thread runs while one batch is decoded, not even one that has a transaction open
MAX_NOTICES = 5
NO_DATABASE = 7000
TOO_WIDE = 7007
NOTHING_FOUND = 9003
CONTROLLER_DOWN = "The Slurm controller is not answering."
TOKEN_REFUSED = "Slurm refused the token (authentication failed). It may have expired, or be another cluster's."

_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)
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
_FROM_CONTROLLER = (schemas.Job, schemas.Node, schemas.Partition, schemas.Reservation)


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


class _Identity(schemas.Schema):
    job_id: Any = None
    name: Any = None


class ListReader(Generic[T]):
    """Reads one reply that lists records under `key`, and skips the records that cannot be read.

    A list of jobs can be gigabytes, so `consume` decodes it in batches while it arrives. No library does
    that quickly enough: msgspec needs a whole document, and streaming parsers build the fields that we never read.
    A batch therefore ends before the last text that begins as the first record does, and msgspec checks that cut: the
    batch is valid JSON only if the cut lies between two records of this list. Otherwise it waits for more bytes.
    """

    max_bytes = MAX_REPLY_BYTES  # of the whole reply

    def __init__(self, key: str, record: type[T]) -> None:
        self.facts: dict[str, str] = {}  # Slurm's release and the cluster's name, where the reply gives them
        self._key = key
        self._record = record
        self._records: Records[T] = Records()
        self._count = 0  # of the records decoded
        self._list_start = 0
        self._record_prefix = b""
        self._next_try_at = BATCH_BYTES

    @property
    def is_empty(self) -> bool:
        return not (self._count or self._records.notices)

    def consume(self, body: bytearray) -> None:
        """Takes whole records out of a reply that is still arriving. It leaves the same reply with a shorter list."""
        if len(body) > MAX_REPLY_BYTES:
            problem = f"Slurm's reply has a part larger than {MAX_REPLY_BYTES / 2**20:g} MiB with no whole record."
            raise ProviderError(Cause.TOO_LARGE, problem)
        if len(body) >= self._next_try_at:
            if self._list_start or self._find_list(body):
                self._take_batch(body)
            self._next_try_at = max(BATCH_BYTES, 2 * len(body))  # so that cuts which keep failing cost little

    def finish(self, body: bytearray, status: int = 200) -> Records[T]:
        """All the records, given what `consume` left of the reply, or all of it. Raises the errors that it states."""
        try:
            envelope = self._decode(body)
        except _UNREADABLE:
            raise not_json(body, status) from None
        self._add(envelope.records or [])
        errors = envelope.errors or []
        fatal = [error for error in errors if _code(error) != NOTHING_FOUND]
        if self._record in _FROM_CONTROLLER and not self.is_empty:
            fatal = [error for error in fatal if not str(error.get("source")).startswith("slurmdb_")]
        raise_errors(fatal, status if not errors else None)
        if envelope.records is None and not errors:
            raise ProviderError(Cause.BAD_REPLY, f"The reply has no '{self._key}' list. Is this really Slurm?")
        meta = envelope.meta if isinstance(envelope.meta, dict) else {}
        about = meta.get("slurm") or meta.get("Slurm")
        for name, limit in (("release", 40), ("cluster", 80)):
            if isinstance(about, dict) and (text := clean(str(about.get(name) or ""), limit)):
                self.facts[name] = text
        return self._records

    def _find_list(self, body: bytearray) -> bool:
        opening = re.compile(rb'"%s"\s*:\s*\[(?=\s*(\{\s*"\w+"))' % re.escape(self._key.encode()))
        found = opening.search(body, 0, BATCH_BYTES)
        if found is None:
            return False
        try:  # it has to be the reply's own list, not one within something else
            msgspec.json.decode(body[: found.end()] + b"]}", type=msgspec.Raw)
        except _UNREADABLE:
            return False
        self._list_start, self._record_prefix = found.end(), bytes(found[1])
        return True

    def _take_batch(self, body: bytearray) -> None:
        last_record = body.rfind(self._record_prefix, self._list_start)
        comma = body.rfind(b",", self._list_start, max(0, last_record))
        if comma < 0 or body[comma + 1 : last_record].strip():
            return
        with memoryview(body) as view:
            batch = b"".join((b"[", view[self._list_start : comma], b"]"))
        try:
            records = _list_decoder(cast(Any, self._record)).decode(batch)
        except _UNREADABLE:
            try:
                raws = _list_decoder(msgspec.Raw).decode(repair_json(batch))
            except _UNREADABLE:
                return
            records = self._one_by_one(raws)
        self._add(records)
        del body[self._list_start : comma + 1]

    def _decode(self, body: bytearray) -> Any:
        try:
            envelope = _envelope_decoder(self._key, cast(Any, self._record)).decode(body)
        except _UNREADABLE:
            envelope = _envelope_decoder(self._key, msgspec.Raw).decode(repair_json(body))
            envelope.records = envelope.records and self._one_by_one(envelope.records)
        return envelope

    def _one_by_one(self, raws: list[msgspec.Raw]) -> list[T]:
        records = []
        for raw in raws:
            try:
                records.append(msgspec.json.decode(raw, type=self._record))
            except _UNREADABLE as problem:
                _skip(self._records, _identify(raw, self._key), problem)
        return records

    def _add(self, records: list[T]) -> None:
        self._count += len(records)
        self._records.items += records


@cache
def _envelope_decoder(key: str, record: Any) -> "msgspec.json.Decoder[Any]":
    fields: list[Any] = [("meta", Any, None), ("errors", list[dict[str, Any]] | None, None)]
    fields.append(("records", list[record] | None, msgspec.field(default=None, name=key)))
    return msgspec.json.Decoder(msgspec.defstruct("Envelope", fields))


@cache
def _list_decoder(record: Any) -> "msgspec.json.Decoder[Any]":
    return msgspec.json.Decoder(list[record])


def _identify(raw: msgspec.Raw, key: str) -> object:
    try:
        identity = msgspec.json.decode(raw, type=_Identity)
    except _UNREADABLE:
        return None
    if key != "jobs":
        return identity.name
    return identity.job_id if str(identity.job_id).isdigit() else None


def _skip(records: Records[T], identity: object, problem: object) -> None:
    native_id = str(identity) if isinstance(identity, int | str) else None
    records.skip(native_id)
    if len(records.notices) < MAX_NOTICES:
        which = "a record with no id" if native_id is None else f"record {native_id}"
        records.notices.append(clean(f"Skipped {which}: {problem}"))


def convert_records(records: Records[T], read: Callable[[T], U], identify: Callable[[T], object]) -> list[U]:
    """A record for which `read` raises ValueError is skipped, and noted in `records`."""
    converted = []
    for item in records.items:
        try:
            converted.append(read(item))
        except ValueError as problem:
            _skip(records, identify(item), problem)
    return converted


def require_all(records: Records[T], what: str) -> list[T]:
    """For records that say what is *not* allowed, where skipping one would give a wrong answer."""
    if records.notices:
        raise ProviderError(Cause.BAD_REPLY, f"Cannot read Slurm's {what}. {records.notices[0]}")
    return records.items


def read_object(body: bytearray, key: str, shape: type[T], status: int) -> T:
    """For the one route whose answer is an object, not a list."""
    read_answer(body, status)
    try:
        # Up to v0.0.41, an infinite fair-share level is a bare Infinity.
        parts = msgspec.json.decode(repair_json(body), type=dict[str, msgspec.Raw])
        return msgspec.json.decode(parts[key], type=shape)
    except (*_UNREADABLE, KeyError):
        raise ProviderError(Cause.BAD_REPLY, f"Cannot read Slurm's {key}.") from None


def read_answer(body: bytearray, status: int, harmless: int = 0) -> str:
    """The reply to an action. Later versions put each job's own result in `status` or `results`."""
    try:
        reply = msgspec.json.decode(repair_json(body), type=dict[str, Any])
    except _UNREADABLE:
        raise not_json(body, status) from None
    errors = _objects(reply.get("errors"))
    for result in _objects(reply.get("status")) + _objects(reply.get("results")):
        error = result.get("error")
        if isinstance(error, dict) and error.get("code") not in (None, 0, harmless):
            errors.append({"error_number": error["code"], "error": error.get("string")})
        elif result.get("error_code"):
            errors.append(result)
    raise_errors(errors, status)
    warnings = [str(warning.get("description")) for warning in _objects(reply.get("warnings"))]
    return clean("; ".join([f"HTTP {status}", *warnings]), 500)


def _objects(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, list):
        return [found for item in value for found in _objects(item)]
    return [value] if isinstance(value, dict) else []


def raise_errors(errors: list[dict[str, Any]], status: int | None) -> None:
    if not errors:
        if status is not None and status >= 400:
            raise not_json(bytearray(), status)
        return
    codes = [_code(error) for error in errors]
    parts = (str(error[key]) for error in errors[:3] for key in ("error", "description", "why") if error.get(key))
    message = clean(": ".join(dict.fromkeys(part for part in parts if part != "No error")), 300).rstrip(".")
    cause = next((_CAUSE_BY_NUMBER[code] for code in codes if code in _CAUSE_BY_NUMBER), None)
    if cause is Cause.AUTH:
        raise ProviderError(cause, TOKEN_REFUSED)
    if cause is Cause.FORBIDDEN:
        raise ProviderError(cause, f"gpudeck's Slurm user lacks the right to do this. Slurm says: {message}.")
    if "Unspecified error" in message and not any(code > 0 for code in codes):
        raise Unspecified
    if TOO_WIDE in codes:
        raise TooWide
    if NO_DATABASE in codes:
        raise NoDatabase(Cause.SERVER, f"Slurm's accounting is not answering. Slurm says: {message}.")
    refused = any(code in span for code in codes for span in _REFUSALS)
    raise ProviderError(cause or (Cause.REFUSED if refused else Cause.SERVER), f"Slurm says: {message or 'error'}.")


def not_json(body: bytearray, status: int) -> ProviderError:
    if status in (401, 511) or b"Authentication" in body[:40]:
        return ProviderError(Cause.AUTH, TOKEN_REFUSED)
    if status == 403:
        return ProviderError(Cause.FORBIDDEN, "The server denies gpudeck the right to this (HTTP 403).")
    if status in (404, 405):
        return ProviderError(Cause.NOT_OFFERED, f"slurmrestd does not offer this (HTTP {status}).", status=status)
    if status in (502, 504):
        return ProviderError(Cause.SERVER, f"The Slurm controller is not answering (HTTP {status}).")
    if status >= 400:
        return ProviderError(
            Cause.SERVER if status >= 500 else Cause.REFUSED, f"The server answered HTTP {status}.", status=status
        )
    what = (
        "a web page" if body[:200].lstrip().startswith(b"<") else "cut off or unexpected: not the JSON that Slurm sends"
    )
    return ProviderError(Cause.BAD_REPLY, f"The reply is {what}.")


def _code(error: dict[str, Any]) -> int:
    return next((error[key] for key in ("error_number", "error_code", "errno") if isinstance(error.get(key), int)), 0)
