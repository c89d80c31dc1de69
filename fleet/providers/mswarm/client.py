"""A node's routes, its errors, and the tokens that we sign for it."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

import jwt
import msgspec

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import JsonApi, segment
from fleet.providers.mswarm import schemas
from fleet.providers.settings import read_secret
from fleet.providers.utils.http import Reply

T = TypeVar("T")

JOB_CONTROL = "/v1/swarm/self-hosted/node/generic-job-control"
JOB_CLAIMS = ("job_id", "request_id", "schema_version", "job_type")  # those of a job's token
TOKEN_LIFETIME = timedelta(hours=1)
TOKEN_BACKDATING = timedelta(minutes=1)  # the node allows no leeway between clocks
JOB_GONE = "The node no longer has this job: a restart empties its list."

_KNOWN_ERRORS = {
    "job_not_found": (Cause.NOT_FOUND, JOB_GONE),
    "unauthorized": (Cause.AUTH, "The node refused the token. Check the secret, and that both clocks are right."),
    "owner_local_required": (
        Cause.FORBIDDEN,
        "The node serves its jobs only while it listens on loopback and has no public direct URL.",
    ),
    "feature_disabled": (Cause.SETTINGS, "The node runs no jobs. Set MSWARM_SELF_HOSTED_GENERIC_JOBS_ENABLED=1 on it."),
    "missing_config": (
        Cause.SETTINGS,
        "The node has no signing secret. Set MSWARM_SELF_HOSTED_INVOCATION_SIGNING_SECRET on it.",
    ),
    "job_retry_requires_terminal_state": (Cause.REFUSED, "The node retries only a job that has ended."),
    "job_retry_not_allowed_for_succeeded_jobs": (Cause.REFUSED, "The node does not retry a job that succeeded."),
}


class MswarmClient(JsonApi):
    title = "The node"

    def headers(self) -> dict[str, str]:
        return {}  # each route has a token of its own

    def node_id(self) -> str:
        return self.get("/healthz", schemas.Health).node_id

    def ops(self) -> schemas.Ops:
        try:
            return self.get(f"{JOB_CONTROL}/ops", schemas.Ops, {"audit_limit": 0}, headers=self._signed("ops.read", {}))
        except ProviderError as error:
            if error.status == 400 and (actual := self.node_id()) != self.config["node_id"]:
                raise ProviderError(
                    Cause.SETTINGS, f"The node at this address has the node_id {actual[:100]!r}."
                ) from None
            raise

    def snapshot(self, claims: Mapping[str, Any], shape: type[T]) -> T:
        return self.get(
            f"{JOB_CONTROL}/jobs/{segment(claims['job_id'])}", shape, headers=self._signed("invoke", claims)
        )

    def act(self, claims: Mapping[str, Any], verb: str) -> str:
        path = f"{JOB_CONTROL}/jobs/{segment(claims['job_id'])}/{verb}"
        return f"HTTP {self.call('POST', path, headers=self._signed('invoke', claims)).status}"

    def submit(self, claims: Mapping[str, Any], request: Mapping[str, Any]) -> str:
        ids = {"job_id": claims["job_id"], "request_id": claims["request_id"], "node_id": self.config["node_id"]}
        reply = self.call(
            "POST", f"{JOB_CONTROL}/jobs", headers=self._signed("invoke", claims), json={**ids, "job": request}
        )
        return f"HTTP {reply.status}"

    def _signed(self, scope: str, job: Mapping[str, Any]) -> dict[str, str]:
        now = datetime.now(UTC)
        claims = {
            **{name: job[name] for name in JOB_CLAIMS if job},
            "node_id": self.config["node_id"],
            "scope": f"self_hosted.generic_job.{scope}",
            "iat": now - TOKEN_BACKDATING,
            "exp": now + TOKEN_LIFETIME,
            "deadline_at": (now + TOKEN_LIFETIME).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        }
        try:
            token = jwt.encode(claims, read_secret("secret", self.config["secret"]), "HS256")
        except jwt.PyJWTError:
            raise ProviderError(
                Cause.SETTINGS, "The secret looks like a key file, not the node's signing secret."
            ) from None
        return {"Authorization": f"Bearer {token}"}

    def error_message(self, reply: Reply) -> str:
        """Only codes: the node's sentences can quote a job's arguments."""
        try:
            problem = msgspec.json.decode(reply.body, type=schemas.Problem)
        except (ValueError, RecursionError):
            return ""
        code = problem.message if problem.message in _KNOWN_ERRORS else problem.code
        return code if re.fullmatch(r"[A-Za-z_]{1,60}", code) else ""

    def failure(self, reply: Reply, message: str) -> ProviderError:
        if message in _KNOWN_ERRORS:
            cause, text = _KNOWN_ERRORS[message]
            words = text if cause in (Cause.NOT_FOUND, Cause.REFUSED) else ""
            return ProviderError(cause, text, status=reply.status, words=words)
        if reply.status == 404:  # not a job that is gone
            return ProviderError(Cause.SETTINGS, "The node has no such route (HTTP 404). Check the address.")
        return super().failure(reply, message)
