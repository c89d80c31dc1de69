"""One job, put together from the up to three places that know of it. Any of them can lag behind the others."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import msgspec
from msgspec import Struct

from fleet.providers.errors import ProviderError
from fleet.providers.json_api import segment
from fleet.providers.nosana import wire
from fleet.providers.nosana.api import NosanaApi, deployment_path, is_passing, job_path
from fleet.providers.nosana.masking import Masker
from fleet.providers.reports import JobReport
from fleet.providers.utils.text import parse_time


class Origin(Struct, kw_only=True):
    """Where a job came from, which its own record does not say. It is kept in `ref`."""

    name: str = ""
    owner: str = ""
    deployment: str = ""
    revision: int | None = None
    confidential: bool = False
    replaced: bool = False  # its deployment posts another as soon as it ends
    renewed: bool = False  # its deployment extends it
    rotated: bool = False  # its deployment stops it at a set time, however long its own limit is
    rerun_of: str = ""


def origin_of(job: JobReport) -> Origin:
    return msgspec.convert(job.ref.get("origin", {}), Origin)


@dataclass(frozen=True)
class Wanted:
    address: str
    origin: Origin
    row: wire.JobRow | None = None
    known: JobReport | None = None

    @classmethod
    def again(cls, job: JobReport) -> "Wanted":
        return cls(job.native_id, origin_of(job), known=job)


@dataclass(frozen=True)
class JobRecord:
    wanted: Wanted
    views: list[wire.Job]  # the network's own record first, if it has one

    @property
    def latest(self) -> wire.Job:
        return max(self.views, key=lambda view: _progress(view.state))

    @property
    def terms(self) -> wire.Job:
        """The view with the time limit and the rate, if any has them."""
        return self.views[0]

    @property
    def state(self) -> str:
        return wire.state_name(self.latest.state)

    @property
    def ended_at(self) -> datetime | None:
        if self.state not in wire.ENDED:
            return None
        row = self.wanted.row
        return wire.from_epoch(self.latest.time_end) or (parse_time(row.updated_at) if row else None)

    @cached_property
    def result(self) -> wire.Result | None:
        return next(filter(None, map(_result, reversed(self.views))), None)

    @cached_property
    def masked(self) -> Masker:
        return Masker(document for view in self.views for document in (view.job_definition, view.job_result))


def read_record(api: NosanaApi, wanted: Wanted) -> JobRecord | None:
    public = api.find(job_path(wanted.address), wire.Job)
    views = [public] if public else []
    row = wanted.row
    if wanted.origin.deployment and _deployment_knows_more(public, wanted):
        try:
            private = api.find(deployment_path(wanted.origin.deployment, f"/jobs/{segment(wanted.address)}"), wire.Job)
        except ProviderError as error:
            # It fails for good when a result has gone from IPFS, which must not keep the job running here.
            if not (is_passing(error) and (public or row)):
                raise
        else:
            views += [private] if private else []
    if row:
        views.append(wire.Job(row.state, row.market, row.node, time_start=row.time_start))
    return JobRecord(wanted, views) if views else None


def is_behind(state: int | str, known: JobReport | None) -> bool:
    """A job never goes back, so a record that does is an old one."""
    before = known.native_state if known else ""
    return before in wire.JOB_STATES and _progress(state) < _progress(before)


def _deployment_knows_more(public: wire.Job | None, wanted: Wanted) -> bool:
    if public is None or is_behind(public.state, wanted.known):
        return True
    if wanted.row and _progress(public.state) < _progress(wanted.row.state):
        return True
    return wire.state_name(public.state) in wire.ENDED and (wanted.origin.confidential or not _result(public))


def _progress(state: int | str) -> int:
    return {"QUEUED": 0, "RUNNING": 1, "COMPLETED": 3, "STOPPED": 3}.get(wire.state_name(state), 2)


def _result(view: wire.Job) -> wire.Result | None:
    try:
        result: wire.Result | None = msgspec.json.decode(view.job_result, type=wire.Result | None, strict=False)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return None
    return result if result and result.op_states else None
