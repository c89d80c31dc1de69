"""The `jobs` feed: deployments, their jobs, and the jobs that only we know to be ours."""

from datetime import UTC, datetime, timedelta

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import Records
from fleet.providers.nosana import wire
from fleet.providers.nosana.account import Account
from fleet.providers.nosana.api import is_passing, read_in_parallel
from fleet.providers.nosana.deployments import OVER, Seen, deployment_report, origin_for, read_events, version
from fleet.providers.nosana.jobs import is_awaited
from fleet.providers.nosana.records import JobRecord, Wanted, is_behind, read_record
from fleet.providers.reports import ENDED_STATES, LIVE_STATES, JobKind, JobListing, JobReport, JobState
from fleet.providers.settings import import_cutoff
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.text import parse_time

IMPORTS_PER_POLL = 40  # of ended deployments, and of ended jobs
OVERLAP = timedelta(minutes=10)  # for rows that are written a little after the time that they carry


class Lister:
    def __init__(self, account: Account, deadline: Deadline) -> None:
        self.account, self.api, self.deadline = account, account.api, deadline
        self.now = datetime.now(UTC)
        self.cutoff = import_cutoff(account.config)
        self.listing = JobListing(jobs=[])
        self.finished: set[str] = set()  # jobs that need never be read again

    def run(self) -> JobListing:
        deployments = self._deployments()
        read_in_parallel(self._look_inside, [seen for seen in deployments if self._may_have_news(seen)])
        records = self._read_jobs(self._wanted(deployments))
        markets = [seen.deployment.market for seen in deployments] + [record.terms.market for record in records]
        self.listing.notices += self.account.markets.learn(self.api, markets)
        jobs = {record.wanted.address: self.account.report(record) for record in records}
        self.finished |= {address for address, job in jobs.items() if job.state in ENDED_STATES}
        for seen in deployments:
            self._take_notes(seen, jobs)
        self.listing.jobs = [*(deployment_report(seen, self.account.markets) for seen in deployments), *jobs.values()]
        return self.listing

    def _deployments(self) -> list[Seen]:
        records = Records[wire.Deployment]()
        records.read(self.api.deployments(), wire.Deployment, lambda item: item, lambda raw: raw["id"])
        self.listing = JobListing(jobs=[], **records.caveats())
        by_id = {item.id: item for item in records.items}
        known = self.account.stored_jobs.jobs(by_id)
        current, imports = [], []
        for item in by_id.values():
            seen = Seen.of(item, known.get(item.id))
            # However long ago it stopped, it can be started again unless it is archived.
            wanted = item.status != "ARCHIVED" or item.updated_at >= self.cutoff
            if item.status not in OVER or item.active_jobs:
                current.append(seen)
            elif seen.known is None:
                imports += [seen] if wanted else []
            elif wanted or self._may_have_news(seen):
                current.append(seen)
        return current + imports[:IMPORTS_PER_POLL]

    def _may_have_news(self, seen: Seen) -> bool:
        return seen.deployment.status != "DRAFT" and seen.notes.settled != version(seen.deployment)

    def _look_inside(self, seen: Seen) -> None:
        deployment = seen.deployment.id
        try:
            raws = self.api.job_rows(deployment, seen.notes.since)
        except ProviderError as error:
            if error.cause is Cause.NOT_FOUND:  # deleted since it was listed
                return
            raise
        seen.rows = Records[wire.JobRow]().read(raws, wire.JobRow, lambda row: row, lambda raw: raw["job"])
        try:
            seen.events = read_events(self.api.newest_events(deployment))
        except ProviderError as error:
            if is_passing(error):
                self.listing.notices.append(f"The events of {seen.deployment.name} could not be read. {error}")
            elif error.cause in (Cause.FORBIDDEN, Cause.NOT_FOUND):
                seen.events = ()
            else:
                raise

    def _wanted(self, deployments: list[Seen]) -> list[Wanted]:
        """Live jobs first, then as much history as one poll takes."""
        rows: dict[str, tuple[wire.Deployment, wire.JobRow]] = {}
        for seen in deployments:
            if seen.rows:
                rows |= {row.job: (seen.deployment, row) for row in seen.rows.items}
                self.listing.unreadable |= seen.rows.unreadable
                self.listing.notices += seen.rows.notices
        stored = self.account.stored_jobs.jobs(rows)
        live, imports = [], []
        for address, (deployment, row) in rows.items():
            known = stored.get(address)
            wanted = Wanted(address, origin_for(deployment, row), row, known)
            if known and known.state in ENDED_STATES and not _vanished(known):
                self.finished.add(address)
            elif known or row.state not in wire.ENDED:
                live.append(wanted)
            elif (row.updated_at or row.created_at) >= self.cutoff:
                imports.append(wanted)
            else:
                self.finished.add(address)
        # No list has the jobs that a rerun posted, or those that outlive their deployment.
        others = (job for job in self.account.stored_jobs.live_jobs() if job.kind is JobKind.BATCH)
        live += [Wanted.again(job) for job in others if job.native_id not in rows]
        return live + imports[:IMPORTS_PER_POLL]

    def _read_jobs(self, wanted: list[Wanted]) -> list[JobRecord]:
        def read(item: Wanted) -> JobRecord | ProviderError | None:
            if _is_import(item) and self.deadline.half_spent():
                return None
            try:
                return read_record(self.api, item)
            except ProviderError as error:
                if is_passing(error):
                    return error
                raise

        results = list(zip(wanted, read_in_parallel(read, wanted), strict=True))
        of_live_jobs = [result for item, result in results if not _is_import(item)]
        outages = [error for error in of_live_jobs if isinstance(error, ProviderError) and error.cause is Cause.SERVER]
        if outages and len(outages) == len(of_live_jobs):
            raise outages[0]
        records = []
        for item, result in results:
            if isinstance(result, JobRecord) and not is_behind(result.state, item.known):
                records.append(result)
            elif result or is_awaited(item.known):
                self.listing.unreadable.add(item.address)
            if isinstance(result, ProviderError):
                self.listing.notices.append(f"Skipped the job {item.address}, which could not be read. {result}")
        return records

    def _take_notes(self, seen: Seen, jobs: dict[str, JobReport]) -> None:
        """So that the next poll asks only for what can still change."""
        if seen.rows is None:
            return
        rows = sorted(seen.rows.items, key=lambda row: row.created_at)
        rates = [jobs[row.job].ref["rate"] for row in rows if row.job in jobs]
        seen.notes.rate = next((rate for rate in reversed(rates) if rate is not None), seen.notes.rate)
        if seen.rows.notices:
            return
        unfinished = [row for row in rows if row.job not in self.finished]
        if rows and (mark := parse_time((unfinished[0] if unfinished else rows[-1]).created_at)):
            seen.notes.since = min(mark, self.now) - OVERLAP
        over = seen.deployment.status in OVER and not unfinished and seen.events is not None
        seen.notes.settled = version(seen.deployment) if over else ""


def _is_import(wanted: Wanted) -> bool:
    was_live = wanted.known is not None and wanted.known.state in LIVE_STATES
    return wanted.row is not None and wanted.row.state in wire.ENDED and not was_live


def _vanished(job: JobReport) -> bool:
    """It was given up as lost without Nosana ever saying that it ended."""
    return job.state is JobState.LOST and job.native_state not in wire.ENDED
