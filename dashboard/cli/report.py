"""`gpudeck report` sends what a trainer writes: Hugging Face's trainer_state.json or LLaMA-Factory's trainer_log.jsonl.

It runs beside a training job, so it needs neither Django nor a database.
"""

import json
import os
import re
import signal
import threading
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer
import webencodings

from dashboard.cli.client import NOTICE_HEADER, authorities_for, plain
from dashboard.cli.startup import fail

MAX_BYTES = 256 * 2**20
BATCH = 1000
POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")

Point = dict[str, Any]

# For each of our figures, the trainers' names for it in order of preference.
_FIGURES = {
    "epoch": ("epoch",),
    "loss": ("loss",),
    "eval_loss": ("eval_loss",),
    "learning_rate": ("learning_rate", "lr"),
    "accuracy": ("accuracy", "eval_accuracy", "rewards/accuracies", "mean_token_accuracy"),
    "reward": ("reward",),
    "grad_norm": ("grad_norm",),
}
_DURATION = re.compile(r"(?:(\d{1,5}) days?, )?(\d{1,6}):(\d\d):(\d\d)(?:\.\d+)?")


class Unreadable(Exception):
    pass


def read_points(path: Path) -> tuple[list[Point], list[str]]:
    """The file's points, and a note on each thing that was skipped."""
    if path.stat().st_size > MAX_BYTES:
        raise Unreadable(f"it is larger than {MAX_BYTES >> 20} MiB")
    text, _ = webencodings.decode(path.read_bytes(), "utf-8", "replace")  # or what its byte order mark says
    if not text.strip():
        raise Unreadable("it is empty")
    whole = _parsed(text)
    if isinstance(whole, dict) and isinstance(whole.get("log_history"), list):
        return _from_state(whole), []
    points: list[Point] = []
    skipped = []
    lines = text.splitlines()
    for number, line in enumerate(lines, start=1):
        if point := _point(_parsed(line)):
            while points and points[-1]["step"] > point["step"]:  # the run went back to a checkpoint
                points.pop()
            points.append(point)
        elif line.strip() and (number < len(lines) or text[-1] in "\r\n"):  # the last may be half written
            skipped.append(f"line {number} is not JSON with a step")
    if not points:
        raise Unreadable("it is neither a whole trainer_state.json nor a trainer_log.jsonl with steps in it")
    return points, skipped


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _from_state(state: dict[str, Any]) -> list[Point]:
    end = {"step": state.get("global_step"), "total_steps": state.get("max_steps")}
    return [point for entry in (*state["log_history"], end) if (point := _point(entry))]


def _point(entry: Any) -> Point | None:
    if not isinstance(entry, dict) or (step := _count(entry.get("current_steps", entry.get("step")))) is None:
        return None
    point: Point = {"step": step, "total_steps": _count(entry.get("total_steps")) or None}
    for name, keys in _FIGURES.items():
        point[name] = next((value for key in keys if (value := _number(entry.get(key))) is not None), None)
    for name in ("elapsed", "remaining"):
        point[f"{name}_seconds"] = _seconds(entry.get(f"{name}_time"))
    return {name: value for name, value in point.items() if value is not None}


def _count(value: Any) -> int | None:
    number = _number(value)
    return int(number) if isinstance(number, float) and 0 <= number <= 10**15 else None


def _number(value: Any) -> float | str | None:
    """NaN and infinity become "NaN", which JSON can carry."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if number - number == 0 else "NaN"


def _seconds(value: Any) -> int | None:
    if not (found := _DURATION.fullmatch(" ".join(str(value).split()))):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


class TemporaryError(Exception):
    """Worth another try."""

    def __init__(self, message: str, wait: int | None = None) -> None:
        super().__init__(message)
        self.wait = wait


def report(
    file: Annotated[
        Path, typer.Argument(help="A trainer_state.json or trainer_log.jsonl, or the folder that gets one.")
    ],
    url: Annotated[str, typer.Option(envvar="GPUDECK_URL", help="gpudeck's address.")],
    token: Annotated[str, typer.Option(envvar="GPUDECK_TOKEN", help="Best given by the variable, which ps hides.")],
    follow: Annotated[bool, typer.Option("--follow", help="Keep sending as it grows, until stopped.")] = False,
    job: Annotated[int | None, typer.Option(envvar="GPUDECK_JOB", help="gpudeck's id of the job.")] = None,
    provider: Annotated[str, typer.Option(envvar="GPUDECK_PROVIDER", help="The job's provider.")] = "",
    native_id: Annotated[str, typer.Option(help="The provider's id of the job. Default: this job's own.")] = "",
    interval: Annotated[float, typer.Option(min=0.1, help="Seconds between looks.")] = 10,
) -> None:
    """Send a training run's progress to its job's page."""
    name = {} if job else {"provider": provider, "native_id": native_id or _own_id()}
    reporter = _Reporter(
        f"{url.strip().rstrip('/')}/api/v1/jobs/{f'{job}/' if job else ''}metrics", name, token.strip()
    )
    stopping = threading.Event()
    if follow:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stopping.set())
    while True:
        final = stopping.is_set()
        try:
            reporter.catch_up(file)
        except TemporaryError as problem:
            if final or not (follow or problem.wait):
                fail(str(problem))
            reporter.warn_once(f"{problem} Trying again.")
            stopping.wait(problem.wait or interval)
            continue
        if final or not follow:
            typer.echo(f"Reported up to step {reporter.sent[-1]['step']:,}." if reporter.sent else "Nothing to report.")
            return
        stopping.wait(interval)


def _own_id() -> str:
    env = os.environ
    if env.get("SLURM_JOB_ID"):
        return env["SLURM_JOB_ID"]
    if env.get("JUPYTERHUB_USER"):
        return f"jupyterhub:{env['JUPYTERHUB_USER']}/{env.get('JUPYTERHUB_SERVER_NAME', '')}"
    if env.get("KUBERNETES_SERVICE_HOST") and env.get("HOSTNAME") and POD_NAMESPACE.is_file():
        return f"{POD_NAMESPACE.read_text().strip()}/{env['HOSTNAME']}"
    return fail("this is not a Slurm job, a hub's server or a pod. Give --job, or --native-id.")


def _newest(path: Path) -> Path:
    """Hugging Face saves its state in a new folder at each checkpoint."""
    if not path.is_dir():
        return path
    if (log := path / "trainer_log.jsonl").is_file():
        return log
    states = [*path.glob("trainer_state.json"), *path.glob("checkpoint-*/trainer_state.json")]
    return max(states, key=lambda state: state.stat().st_mtime, default=path / "trainer_state.json")


class _Reporter:
    def __init__(self, url: str, name: dict[str, str], token: str) -> None:
        self.url, self.name, self.token = url, name, token
        self.sent: list[Point] = []
        self.sent_version: object = None
        self.warned: set[str] = set()

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            typer.echo(f"gpudeck: {message}", err=True)

    def catch_up(self, path: Path) -> None:
        try:
            path = _newest(path)
            version = (path, path.stat().st_mtime_ns, path.stat().st_size)
            if version == self.sent_version:
                return
            points, skipped = read_points(path)
        except (OSError, Unreadable) as error:
            raise TemporaryError(
                f"cannot read {path}: {error.strerror if isinstance(error, OSError) else error}."
            ) from None
        for note in skipped[:5]:
            self.warn_once(f"skipped: {note}.")
        pairs = zip(self.sent, points, strict=False)
        same = next((at for at, (old, new) in enumerate(pairs) if old != new), min(len(self.sent), len(points)))
        for first in range(same, len(points), BATCH):
            self._send(points[first : first + BATCH])
            self.sent = points[: first + BATCH]
        self.sent_version = version

    def _send(self, points: list[Point]) -> None:
        if not (self.token.isascii() and self.token.isprintable() and self.token):
            fail("the token is not valid: it is one line that starts with gpd_.")
        headers = {"Authorization": f"Bearer {self.token}"}
        try:
            reply = httpx.post(
                self.url,
                params=self.name,
                json={"points": points},
                headers=headers,
                verify=authorities_for(self.url),
                timeout=30,
            )
        except (httpx.UnsupportedProtocol, httpx.InvalidURL):
            fail("the address must be a valid one that starts with http:// or https://.")
        except httpx.HTTPError as error:
            raise TemporaryError(f"gpudeck is unreachable: {error}.") from None
        try:
            answer = reply.json()
            if reply.is_success and "job_id" in answer:
                if notice := reply.headers.get(NOTICE_HEADER):
                    self.warn_once(plain(notice))
                return
            problem = str(answer["detail"])
        except (ValueError, LookupError, TypeError):
            problem = "the address answered, but not as gpudeck does. Check it."
        if reply.status_code == 429:
            wait = reply.headers.get("Retry-After", "")
            raise TemporaryError(problem, int(wait) if wait.isdecimal() else 60)
        if reply.status_code == 404 or reply.is_server_error:
            raise TemporaryError(problem)
        fail(problem)
