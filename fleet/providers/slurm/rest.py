"""slurmrestd: finding its API version, and its routes."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from fleet.providers.errors import Cause, ProviderError, Unanswered
from fleet.providers.settings import read_secret
from fleet.providers.slurm import wire
from fleet.providers.slurm.replies import (
    CONTROLLER_DOWN,
    NoDatabase,
    Records,
    Unspecified,
    add_records,
    not_json,
    read_answer,
    read_object,
    read_records,
)
from fleet.providers.slurm.skimming import Skimmer
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.http import BodyConsumer, Http, Reply

T = TypeVar("T")

VERSIONS = range(45, 36, -1)  # never v0.0.36: an update through it renames the job
# slurmrestd 22.05 sometimes drops a connection that comes right after another closed, and logs "connection invalid".
CONNECTION_GAP_SECONDS = 0.01
ALREADY_DONE = 2021  # Slurm's error number


class Rest:
    def __init__(self, config: Mapping[str, Any], facts: dict[str, Any], deadline: Deadline) -> None:
        self._config = config
        self._facts = facts
        self._http = Http(config, deadline)
        self._just_discovered = False

    def token(self) -> str:
        # `scontrol token` prints it as an assignment, and that is how people save it.
        token = read_secret("token", self._config["token"])
        return token.removeprefix("export ").removeprefix("SLURM_JWT=")

    @property
    def version(self) -> int:
        return self._facts.get("api") or self.discover()

    def discover(self) -> int:
        for version in VERSIONS:
            reply = self._fetch(f"slurm/v0.0.{version}/ping")
            if reply.status == 404:
                continue
            if reply.status >= 400 or not reply.body.lstrip().startswith(b"{"):
                self._read(version, reply, "pings", dict)  # raises with the cause
                raise not_json(reply.body, reply.status)
            self._facts["api"] = version
            self._just_discovered = True
            return version
        raise ProviderError(
            Cause.BAD_REPLY,
            "No Slurm API from v0.0.37 to v0.0.45 answers at this address. Give slurmrestd's own, without /slurm/….",
        )

    def jobs(self) -> Records[wire.Job]:
        return self._get("slurm", "jobs", "jobs", wire.Job)

    def job(self, job_id: str) -> Records[wire.Job]:
        return self._get("slurm", f"job/{job_id}", "jobs", wire.Job)

    def job_resources(self, job_id: str) -> list[wire.JobResources]:
        return self._get("slurm", f"job/{job_id}", "jobs", wire.JobResources).items

    def nodes(self) -> Records[wire.Node]:
        # Also used to read one node: on 22.05 the route for a single node reports no allocated CPUs or memory.
        return self._get("slurm", "nodes", "nodes", wire.Node)

    def partitions(self) -> list[wire.Partition]:
        return self._get("slurm", "partitions", "partitions", wire.Partition).all_or_fail("partitions")

    def reservations(self) -> list[wire.Reservation]:
        return self._get("slurm", "reservations", "reservations", wire.Reservation).all_or_fail("reservations")

    def past_jobs(self, start: int, end: int) -> Records[wire.PastJob]:
        query = {"start_time": f"uts{start}", "end_time": f"uts{end}", "skip_steps": "true"}
        if self.version >= 40:
            # Any flag turns these defaults off, which would hide requeues and cut times to the window.
            query |= {"show_duplicates": "true", "disable_truncate_usage_time": "true"}
        return self._get("slurmdb", f"jobs?{urlencode(query)}", "jobs", wire.PastJob)

    def past_job(self, job_id: str) -> Records[wire.PastJob]:
        return self._get("slurmdb", f"job/{job_id}", "jobs", wire.PastJob)

    def qos(self) -> list[wire.Qos]:
        return self._get("slurmdb", "qos", "QOS" if self.version <= 38 else "qos", wire.Qos).all_or_fail("QOS")

    def associations(self) -> list[wire.Association]:
        return self._get("slurmdb", "associations", "associations", wire.Association).all_or_fail("associations")

    def shares(self) -> list[wire.Share]:
        reply = self._fetch(f"slurm/v0.0.{self.version}/shares")
        return read_object(reply.body, "shares", wire.Shares, reply.status).shares or []

    def own_user(self) -> wire.User:
        name, query = self._config["user"], "?with_coords=true" if self.version >= 40 else ""
        users = self._get("slurmdb", f"user/{quote(name, safe='')}{query}", "users", wire.User).items
        return users[0] if users else wire.User(name)

    def cancel(self, address: str) -> str:
        """Each task or part that had ended comes back as an error, although the rest are cancelled."""
        return self._act("DELETE", f"job/{quote(address, safe='')}", harmless=ALREADY_DONE)

    def set_time_limit(self, address: str, minutes: int) -> str:
        return self._act("POST", f"job/{quote(address, safe='')}", {"time_limit": minutes})

    def requeue(self, address: str) -> str:
        return self._act("POST", "jobs/requeue", {"jobs": [address]})

    def drain(self, node: str, reason: str) -> str:
        return self._act("POST", f"node/{quote(node, safe='')}", {"state": ["DRAIN"], "reason": reason})

    def resume(self, node: str) -> str:
        return self._act("POST", f"node/{quote(node, safe='')}", {"state": ["RESUME"]})

    def _get(self, plugin: str, path: str, key: str, record: type[T]) -> Records[T]:
        version = self.version
        skimmed: Records[T] = Records()
        skimmer = Skimmer(key, partial(add_records, skimmed, key, record))
        reply = self._fetch(f"{plugin}/v0.0.{version}/{path}", skim=skimmer.skim)
        try:
            records = self._read(version, reply, key, record, skimmed)
        except ProviderError as error:
            # After an upgrade of Slurm, the version that we remember may be gone.
            if error.cause is Cause.NOT_OFFERED and not self._just_discovered and self.discover() != version:
                return self._get(plugin, path, key, record)
            raise
        self._facts.update({name: getattr(records, name) for name in ("release", "cluster") if getattr(records, name)})
        return records

    def _read(
        self, version: int, reply: Reply, key: str, record: type[T], skimmed: Records[T] | None = None
    ) -> Records[T]:
        try:
            return read_records(reply.body, key, record, reply.status, skimmed)
        except Unspecified as vague:
            # Accounting checks the same token without the controller, which tells the two causes apart.
            user = quote(self._config["user"], safe="")
            if error := self._probe(f"slurmdb/v0.0.{version}/user/{user}", "users", wire.User):
                raise (error if error.cause is Cause.AUTH else vague) from None
            raise ProviderError(Cause.SERVER, CONTROLLER_DOWN) from None
        except NoDatabase:
            # And the controller checks it without accounting.
            error = self._probe(f"slurm/v0.0.{version}/reservations", "reservations", wire.Reservation)
            if error and error.cause is Cause.AUTH:
                raise error from None
            raise

    def _probe(self, path: str, key: str, record: type[T]) -> ProviderError | None:
        try:
            reply = self._fetch(path)
            read_records(reply.body, key, record, reply.status)
        except ProviderError as error:
            return error
        return None

    def _fetch(self, path: str, skim: BodyConsumer | None = None) -> Reply:
        """Only for routes that change nothing: Slurm also has a GET that requeues."""
        try:
            return self._send("GET", path, skim=skim)
        except Unanswered:
            time.sleep(CONNECTION_GAP_SECONDS)
            return self._send("GET", path, skim=skim)

    def _act(self, method: str, path: str, body: Any = None, harmless: int = 0) -> str:
        route = f"slurm/v0.0.{self.version}/{path}"
        time.sleep(CONNECTION_GAP_SECONDS)  # beforehand, because an action gets no second try
        reply = self._send(method, route, body)
        return read_answer(reply.body, reply.status, harmless)

    def _send(self, method: str, path: str, body: Any = None, skim: BodyConsumer | None = None) -> Reply:
        headers = {
            "X-SLURM-USER-NAME": self._config["user"],
            "X-SLURM-USER-TOKEN": self.token(),
            "Accept": "application/json",
        }
        return self._http.request(method, f"{self._config['url']}/{path}", headers=headers, json=body, consume=skim)
