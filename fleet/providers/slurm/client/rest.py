"""slurmrestd: finding its API version, and its routes."""

import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import msgspec

from fleet.providers.errors import Cause, ProviderError, Unanswered
from fleet.providers.json_api import Records
from fleet.providers.settings import read_secret
from fleet.providers.slurm import schemas
from fleet.providers.slurm.client.changes import ReservationChange
from fleet.providers.slurm.client.job_list import JobFilter, JobListReader, explain_length
from fleet.providers.slurm.client.replies import (
    CONTROLLER_DOWN,
    ListReader,
    NoDatabase,
    Unspecified,
    not_json,
    read_answer,
    read_object,
    require_all,
)
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.http import Http, Reply
from fleet.providers.utils.text import clean

T = TypeVar("T")

# v0.0.37 is Slurm 21.08, 38 is 22.05, 39 is 23.02, 40 is 23.11, 41 is 24.05, 42 is 24.11, and 45 is 26.05.
VERSIONS = range(45, 36, -1)  # never v0.0.36: an update through it renames the job
# slurmrestd 22.05 sometimes drops a connection that comes right after another closed, and logs "connection invalid".
CONNECTION_GAP_SECONDS = 0.01
ALREADY_DONE = 2021  # Slurm's error number


class Rest:
    def __init__(self, config: Mapping[str, Any], facts: dict[str, Any], deadline: Deadline) -> None:
        self._config = config
        self._facts = facts
        self._deadline = deadline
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
                self._read(version, reply, ListReader("pings", dict))  # raises with the cause
                raise not_json(reply.body, reply.status)
            self._facts["api"] = version
            self._just_discovered = True
            return version
        raise ProviderError(
            Cause.BAD_REPLY,
            "No Slurm API from v0.0.37 to v0.0.45 answers at this address. Give slurmrestd's own, without /slurm/….",
        )

    def learn_names(self) -> None:
        pings = self._get("slurm", "ping", "pings", dict).items
        if pings and isinstance(host := pings[0].get("hostname"), str):
            self._facts["controller"] = clean(host).lower()

    def jobs(self, keep: JobFilter, job_id: str = "") -> Records[schemas.Job]:
        path = f"job/{job_id}" if job_id else "jobs"
        with explain_length(self._config):
            return self._list("slurm", path, lambda: JobListReader(keep, self._config, self._deadline))

    def job_resources(self, job_id: str) -> list[schemas.JobResources]:
        return self._get("slurm", f"job/{job_id}", "jobs", schemas.JobResources).items

    def nodes(self) -> Records[schemas.Node]:
        # Also used to read one node: on 22.05 the route for a single node reports no allocated CPUs or memory.
        return self._get("slurm", "nodes", "nodes", schemas.Node)

    def partitions(self) -> list[schemas.Partition]:
        return require_all(self._get("slurm", "partitions", "partitions", schemas.Partition), "partitions")

    def reservations(self) -> list[schemas.Reservation]:
        return require_all(self._get("slurm", "reservations", "reservations", schemas.Reservation), "reservations")

    def past_jobs(self, start: int, end: int) -> Records[schemas.PastJob]:
        query = {"start_time": f"uts{start}", "end_time": f"uts{end}", "skip_steps": "true"}
        if self.version >= 40:
            # Any flag turns these defaults off, which would hide requeues and cut times to the window.
            query |= {"show_duplicates": "true", "disable_truncate_usage_time": "true"}
        return self._get("slurmdb", f"jobs?{urlencode(query)}", "jobs", schemas.PastJob)

    def past_job(self, job_id: str) -> Records[schemas.PastJob]:
        return self._get("slurmdb", f"job/{job_id}", "jobs", schemas.PastJob)

    def qos(self) -> list[schemas.Qos]:
        return require_all(self._get("slurmdb", "qos", "QOS" if self.version <= 38 else "qos", schemas.Qos), "QOS")

    def associations(self) -> list[schemas.Association]:
        return require_all(self._get("slurmdb", "associations", "associations", schemas.Association), "associations")

    def accounts(self) -> list[schemas.Account]:
        # The oldest versions always give the coordinators, and refuse a query that they do not know.
        query = "" if self.version < 40 else "?with_coords=true" if self.version == 40 else "?WithCoordinators=true"
        return require_all(self._get("slurmdb", f"accounts{query}", "accounts", schemas.Account), "accounts")

    def shares(self) -> list[schemas.Share]:
        reply = self._fetch(f"slurm/v0.0.{self.version}/shares")
        return read_object(reply.body, "shares", schemas.Shares, reply.status).shares or []

    def own_user(self) -> schemas.User:
        name, query = self._config["user"], "?with_coords=true" if self.version >= 40 else ""
        users = self._get("slurmdb", f"user/{quote(name, safe='')}{query}", "users", schemas.User).items
        return users[0] if users else schemas.User(name)

    def cancel(self, address: str) -> str:
        """Each task or part that had ended comes back as an error, although the rest are cancelled."""
        return self._act("DELETE", f"job/{quote(address, safe='')}", harmless=ALREADY_DONE)

    def set_time_limit(self, address: str, minutes: int) -> str:
        return self._act("POST", f"job/{quote(address, safe='')}", {"time_limit": minutes})

    def hold(self, address: str, as_user: str = "") -> str:
        """An update in a user's name takes v0.0.39 and AdminLevel=Admin."""
        body = {"hold": True, **({"user_id": as_user} if as_user else {})}
        return self._act("POST", f"job/{quote(address, safe='')}", body)

    def release(self, address: str) -> str:
        return self._act("POST", f"job/{quote(address, safe='')}", {"hold": False})

    def requeue(self, *addresses: str, held: bool = False) -> str:
        return self._act("POST", "jobs/requeue", {"jobs": addresses, **({"flags": ["Hold"]} if held else {})})

    def exclude_nodes(self, address: str, nodes: Collection[str]) -> str:
        """They replace those that the job excludes now."""
        return self._act("POST", f"job/{quote(address, safe='')}", {"excluded_nodes": sorted(nodes)})

    def drain(self, node: str, reason: str) -> str:
        return self._act("POST", f"node/{quote(node, safe='')}", {"state": ["DRAIN"], "reason": reason})

    def resume(self, node: str) -> str:
        return self._act("POST", f"node/{quote(node, safe='')}", {"state": ["RESUME"]})

    def create_reservation(self, change: ReservationChange) -> str:
        """The route changes a reservation that has this name, and otherwise creates one."""
        return self._act("POST", "reservation", msgspec.to_builtins(change))

    update_reservation = create_reservation

    def delete_reservation(self, name: str) -> str:
        return self._act("DELETE", f"reservation/{quote(name, safe='')}")

    def _get(self, plugin: str, path: str, key: str, record: type[T]) -> Records[T]:
        return self._list(plugin, path, lambda: ListReader(key, record))

    def _list(self, plugin: str, path: str, new_reader: Callable[[], ListReader[T]]) -> Records[T]:
        version, reader = self.version, new_reader()
        reply = self._fetch(f"{plugin}/v0.0.{version}/{path}", consume=reader.consume, max_bytes=reader.max_bytes)
        try:
            records = self._read(version, reply, reader)
        except ProviderError as error:
            # After an upgrade of Slurm, the stored version may be gone.
            if error.cause is Cause.NOT_OFFERED and not self._just_discovered and self.discover() != version:
                return self._list(plugin, path, new_reader)
            raise
        self._facts.update(reader.facts)
        return records

    def _read(self, version: int, reply: Reply, reader: ListReader[T]) -> Records[T]:
        try:
            return reader.finish(reply.body, reply.status)
        except Unspecified as vague:
            # Accounting checks the same token without the controller, which tells the two causes apart.
            user = quote(self._config["user"], safe="")
            if error := self._probe(f"slurmdb/v0.0.{version}/user/{user}", "users", schemas.User):
                raise (error if error.cause is Cause.AUTH else vague) from None
            raise ProviderError(Cause.SERVER, CONTROLLER_DOWN) from None
        except NoDatabase:
            # And the controller checks it without accounting.
            error = self._probe(f"slurm/v0.0.{version}/reservations", "reservations", schemas.Reservation)
            if error and error.cause is Cause.AUTH:
                raise error from None
            raise

    def _probe(self, path: str, key: str, record: type[T]) -> ProviderError | None:
        try:
            reply = self._fetch(path)
            ListReader(key, record).finish(reply.body, reply.status)
        except ProviderError as error:
            return error
        return None

    def _fetch(self, path: str, **options: Any) -> Reply:
        """Only for routes that change nothing: Slurm also has a GET that requeues."""
        try:
            return self._send("GET", path, **options)
        except Unanswered:
            time.sleep(CONNECTION_GAP_SECONDS)
            return self._send("GET", path, **options)

    def _act(self, method: str, path: str, body: Any = None, harmless: int = 0) -> str:
        route = f"slurm/v0.0.{self.version}/{path}"
        time.sleep(CONNECTION_GAP_SECONDS)  # beforehand, because an action gets no second try
        reply = self._send(method, route, body)
        return read_answer(reply.body, reply.status, harmless)

    def _send(self, method: str, path: str, body: Any = None, **options: Any) -> Reply:
        headers = {
            "X-SLURM-USER-NAME": self._config["user"],
            "X-SLURM-USER-TOKEN": self.token(),
            "Accept": "application/json",
        }
        return self._http.request(method, f"{self._config['url']}/{path}", headers=headers, json=body, **options)
