"""One running gpudeck with a stand-in cluster, the means to hurt it, and what must hold afterwards."""

import os
import re
import signal
import sqlite3
import subprocess
import threading
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta

import httpx
import psycopg
import pytest

from tests.support.deck import PASSWORD, Deck
from tests.support.fake_slurm import FakeSlurm, job, past_job
from tests.support.loopback import send
from tests.support.tools import wait_for
from tests.support.web import words

BEAT, POLLS, ACTIONS = " beat ", " --queue polls ", " --queue actions "
PAGES = ("/", "/jobs/", "/nodes/", "/providers/")
ENDED_HOURS = 2 * 9 / 60  # two GPUs for nine minutes
_CLOCKS = {
    "fleet_feed": ("succeeded_at", "dispatched_at", "leased_until", "due_at"),
    "fleet_action": ("requested_at", "sent_at", "leased_until", "due_at"),
}


class Installation(Deck):
    def __init__(self, folder, postgres=None, redis=None, disk=None):
        super().__init__(folder, server=postgres and postgres.url, redis=redis and redis.url)
        self.postgres, self.redis, self.disk = postgres, redis, disk
        self.slurm = FakeSlurm()
        self.browser = httpx.Client(base_url=self.url, timeout=30)
        self.finished = set()  # the jobs that have really ended
        self.spare = None  # a running job that no test acts on

    def begin(self):
        self.apply(hpc=self.slurm.settings(interval=1))
        self.add_user("op", "admin")
        self.client = self.up().api("op")
        token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', self.browser.get("/accounts/login/").text)[1]
        form = {"username": "op", "password": PASSWORD, "csrfmiddlewaretoken": token}
        assert self.browser.post("/accounts/login/", data=form).status_code == 302
        self.assert_recovers()

    def close(self):
        self.slurm.close()
        super().close()

    def sql(self, statement):
        if self.server:
            database = psycopg.connect(self.env["DATABASE_URL"], autocommit=True)
        else:
            database = sqlite3.connect(self.folder / "home/gpudeck.sqlite3", timeout=30, isolation_level=None)
        with closing(database):
            cursor = database.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def age(self, seconds):
        """For feeds, actions and their leases, as if that time had passed."""
        earlier = f"{{}} - interval '{seconds} s'" if self.server else f"datetime({{}}, '-{seconds} seconds')"
        for table, columns in _CLOCKS.items():
            self.sql(f"UPDATE {table} SET " + ", ".join(f"{name} = {earlier.format(name)}" for name in columns))

    def pid(self, part):
        return wait_for(lambda: next((pid for pid, line in self.family().items() if part in line), None), part)

    @contextmanager
    def without(self, *parts):
        """`kill -9`, with the supervisor held back from restarting them until the end of the block."""
        pids = [self.pid(part) for part in parts]
        self.process.send_signal(signal.SIGSTOP)
        try:
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            wait_for(lambda: not any(self.family().get(pid) for pid in pids), "them to die")
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    @contextmanager
    def full_disk(self):
        """PostgreSQL's disk is not filled: it is made to refuse each write with the error that it would give."""
        if self.disk:
            with self.disk.full(self.family()):
                yield
            return
        refusal = "BEGIN RAISE disk_full USING MESSAGE = 'No space left on device'; END"
        self.sql(f"CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $${refusal}$$")
        try:
            for table in ("fleet_feed", "fleet_action", "jobs_job"):
                self.sql(f"CREATE TRIGGER no_space BEFORE INSERT OR UPDATE ON {table} EXECUTE FUNCTION refuse()")
            yield
        finally:
            self.sql("CREATE OR REPLACE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'")

    @contextmanager
    def also(self, *commands):
        """More processes, as on other hosts."""
        with (self.folder / "more.log").open("w") as log:
            options = {"env": self.env, "cwd": self.folder, "stdout": log, "stderr": log}
            more = [subprocess.Popen([self.executable, *command.split()], **options) for command in commands]
        try:
            yield more
            assert [process.poll() for process in more] == [None] * len(more)
        finally:
            for process in more:
                process.terminate()
            for process in more:
                process.wait(30)

    @contextmanager
    def answering(self, route, respond):
        """Gives a function that waits for a request. `respond` also gets an event, set when the block ends."""
        reached, over = threading.Event(), threading.Event()
        self.slurm.overrides[route] = lambda handler: (reached.set(), respond(handler, over))
        try:
            yield lambda: wait_for(reached.is_set, route)
        finally:
            del self.slurm.overrides[route]
            over.set()

    def holding(self, route, reply=None):
        """The reply is held back until the end of the block. With none, the line is then cut."""
        return self.answering(route, lambda handler, over: over.wait(120) and reply and send(handler, 200, reply))

    def get(self, route):
        return self.client.get(route).raise_for_status().json()

    def jobs(self):
        """By native id. Every look also checks that none has been ended wrongly, or stored twice."""
        items = self.get("jobs?provider=hpc&limit=1000")["items"]
        found = {int(item["native_id"]): item for item in items}
        assert len(found) == len(items)
        assert {item["state"] for number, item in found.items() if number not in self.finished} <= {"running"}
        return found

    def submit(self, count=1):
        numbers = [len(self.slurm.jobs) + len(self.finished) + n for n in range(1, count + 1)]
        self.slurm.jobs += [job(number, user_name=f"user{number}") for number in numbers]
        return numbers

    def new_jobs(self, count=1):
        numbers = self.submit(count)
        wait_for(lambda: numbers[-1] in self.jobs(), "a new job to show")
        return numbers

    def end_a_job(self):
        """During a fault. Afterwards it must have succeeded, and be in the usage once."""
        number = self.spare
        self.finished.add(number)
        self.slurm.history.append(past_job(number, user=f"user{number}"))
        self.slurm.jobs = [item for item in self.slurm.jobs if item["job_id"] != number]

    def click(self, number):
        """Extends the job: sent twice, that would show."""
        return self.client.post(f"jobs/{self.jobs()[number]['id']}/extend", json={"minutes": 10})

    def extend(self, number):
        reply = self.click(number)
        assert reply.status_code == 202, reply.text
        return reply.json()["id"]

    def outcome(self, action):
        wait_for(lambda: self.get(f"actions/{action}")["state"] not in ("requested", "sent"), "the action's outcome")
        return self.get(f"actions/{action}")["state"]

    def requests(self, route):
        return sum(seen == route for seen, _ in self.slurm.requests)

    def times_sent(self, number):
        return self.requests(f"POST slurm/job/{number}")

    def provider(self):
        return self.get("providers?provider=hpc")["items"][0]

    def assert_stale(self, why):
        assert self.provider()["stale"]
        assert all(item["stale"] for item in self.jobs().values() if item["state"] == "running")
        for path in PAGES:
            page = self.browser.get(path)
            assert page.status_code == 200 and why in words(page), path

    def assert_stale_after(self, seconds, why):
        """A poll that was sent before the fault may yet finish, and make the data current once more."""
        for _ in self.sql("SELECT id FROM fleet_feed"):  # each feed has at most one under way
            self.age(seconds)
            with suppress(AssertionError):
                return self.assert_stale(why)
        self.age(seconds)
        return self.assert_stale(why)

    def assert_recovers(self):
        [self.spare] = self.new_jobs()
        wait_for(lambda: not self.provider()["stale"], "the data to be current")
        wait_for(lambda: self.finished == {n for n, it in self.jobs().items() if it["state"] == "succeeded"}, "ends")
        assert "is stale" not in words(self.browser.get("/jobs/"))
        jobs = self.jobs()
        assert max(map(self.times_sent, jobs)) <= 1
        assert not self.get("actions?state=requested")["items"] + self.get("actions?state=sent")["items"]
        today = datetime.now(UTC).date()
        usage = self.get(f"usage?by=owner&from={today - timedelta(2)}&to={today + timedelta(2)}")["items"]
        hours = {row["key"]: row["gpu_hours"] for row in usage}
        assert [hours[f"user{number}"] for number in self.finished] == [pytest.approx(ENDED_HOURS)] * len(self.finished)
        # The usage of live jobs is summed from these: one run for each job, on its two GPUs.
        counts = "SELECT (SELECT count(*) FROM jobs_attempt), (SELECT count(*) FROM jobs_allocation)"
        assert self.sql(counts) == [(len(jobs), 2 * len(jobs))]
        assert "database is locked" not in self.output
