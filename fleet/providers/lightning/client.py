"""Lightning's credentials, errors, projects and paged lists."""

import base64
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, TypeVar

import msgspec

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import JsonApi, Records, all_pages, segment
from fleet.providers.lightning import schemas
from fleet.providers.settings import read_secret
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.http import Reply
from fleet.providers.utils.text import clean, redact_secrets

J = TypeVar("J", bound=schemas.Job)

PAGE_SIZE = 100
MIN_RECORDS_FOR_ORDER = 10  # records; fewer could be newest first by chance
_CAUSES = {499: Cause.TIMEOUT, 501: Cause.NOT_OFFERED}  # gRPC's "cancelled" and "unimplemented"


@dataclass(frozen=True)
class Project:
    id: str
    name: str
    balance: float | None = None
    title: str = field(default="", compare=False)

    @property
    def path(self) -> str:
        return f"/v1/projects/{segment(self.id)}"


class LightningClient(JsonApi):
    title = "Lightning AI"

    def __init__(self, config: Mapping[str, Any], deadline: Deadline) -> None:
        super().__init__(config, deadline)
        self.deadline = deadline
        self.secrets: set[str] = set()  # environment values that an error or a log may quote
        self.project_ids: list[str] = []  # as last listed

    def headers(self) -> dict[str, str]:
        key = read_secret("token", self.config["token"])
        if user_id := self.config.get("user_id"):
            return {"Authorization": "Basic " + base64.b64encode(f"{user_id}:{key}".encode()).decode()}
        return {"Authorization": f"Bearer {key}"}

    def error_message(self, reply: Reply) -> str:
        return redact_secrets(super().error_message(reply), {*self.secrets, read_secret("token", self.config["token"])})

    def failure(self, reply: Reply, message: str) -> ProviderError:
        cause = _CAUSES.get(reply.status)
        return self.error(cause, reply, message) if cause else super().failure(reply, message)

    def page(self, path: str, query: Mapping[str, Any] | None = None) -> schemas.Page:
        reply = self.call("GET", path, query=query)
        page = self.decode(reply, schemas.Page)
        if page.code or page.message:
            raise self.error(Cause.SERVER, reply, clean(self.error_message(reply), 300))
        return page

    def projects(self) -> Records[Project]:
        def project(row: schemas.Membership) -> Project:
            project_id = schemas.require_id(row.project_id)
            return Project(project_id, row.name or row.display_name or project_id, row.balance, row.display_name or "")

        page = self.page("/v1/memberships", {"filterByUserId": True})
        if not page.memberships:  # every other list is found through these, and would seem empty
            raise ProviderError(Cause.BAD_REPLY, "Lightning AI lists no project for this user.")
        found = Records[Project]().read(page.memberships, schemas.Membership, project, lambda _: "")
        distinct = {item.id: item for item in found.items}.values()
        self.project_ids = sorted(item.id for item in distinct)
        uses = Counter(item.name for item in distinct)  # two organisations can each have a "default"
        found.items = [
            item if uses[item.name] == 1 else replace(item, name=f"{item.name} ({item.id})") for item in distinct
        ]
        return found

    def job(self, project: Project, job_id: str) -> schemas.Job | None:
        return self._one(f"{project.path}/jobs", job_id, schemas.Job)

    def multi_machine_job(self, project: Project, job_id: str) -> schemas.Job | None:
        job = self._one(f"{project.path}/multi-machine-jobs", job_id, schemas.MultiMachineJob)
        if job and job.status:
            job.started_at, job.stopped_at = job.status.started_at, job.status.stopped_at
        return job

    def _one(self, path: str, job_id: str, shape: type[J]) -> J | None:
        if (job := self.find(f"{path}/{segment(job_id)}", shape)) is None:
            return None
        if job.id != job_id:
            raise ProviderError(Cause.BAD_REPLY, "Lightning AI answered with something other than the job.")
        self.secrets |= job.secrets
        return job

    def single_jobs(self, project: Project, since: datetime | None) -> Records[schemas.Job]:
        return self._jobs(f"{project.path}/jobs", {"standalone": True}, since)

    def jobs_and_parts(self, project: Project, since: datetime | None) -> Records[schemas.Job]:
        found = self._jobs(f"{project.path}/jobs", {}, since)
        self.secrets.update(secret for job in found.items if job.multi_machine_job_id for secret in job.secrets)
        return found

    def multi_machine_jobs(self, project: Project, since: datetime | None) -> Records[schemas.Job]:
        return self._jobs("/v1/jobs/all", {"projectId": project.id, "jobTypes": "JOB_TYPE_MULTI_MACHINE_JOB"}, since)

    def _jobs(self, path: str, query: Mapping[str, Any], since: datetime | None) -> Records[schemas.Job]:
        """At least those created after `since`. No order is promised, so paging stops early only where one shows."""
        created: list[datetime | None] = []

        def read(token: str | None) -> tuple[list[msgspec.Raw], str | None]:
            page = self.page(path, {**query, "limit": PAGE_SIZE, "pageToken": token})
            raws = page.jobs or page.all_jobs or []
            if since and page.next_page_token:
                created.extend(map(_created_at, raws))
                if _reaches_back(created, since):
                    return raws, None
            return raws, page.next_page_token or None

        found = Records[schemas.Job]().read(all_pages(read), schemas.Job, _job_with_id, lambda record: record["id"])
        found.items = list({job.id: job for job in found.items}.values())  # pages shift as jobs are added
        return found


def _job_with_id(job: schemas.Job) -> schemas.Job:
    schemas.require_id(job.id)
    return job


def _created_at(raw: msgspec.Raw) -> datetime | None:
    try:
        return schemas.past_time(msgspec.json.decode(raw, type=schemas.Dated).created_at)
    except (msgspec.MsgspecError, ValueError):
        return None


def _reaches_back(created: Sequence[datetime | None], since: datetime) -> bool:
    times = [at for at in created if at]
    return len(set(times)) >= MIN_RECORDS_FOR_ORDER and times == sorted(times, reverse=True) and times[-1] < since
