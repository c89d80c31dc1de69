"""Talking to the API server."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import JsonApi, all_pages, segment
from fleet.providers.kubernetes import wire
from fleet.providers.settings import check_url
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.http import Reply

T = TypeVar("T")

ACCOUNT_FOLDER = Path("/var/run/secrets/kubernetes.io/serviceaccount")
PAGE_SIZE = 500
LIST_TRIES = 3
MANAGER = "gpudeck"

# A refusal may quote the whole pod spec, environment and all, so only these parts of one are repeated.
_HARMLESS = re.compile(
    r'User "[^"]{1,200}" cannot \w+ resource "[\w/]+" in API group "[\w.]*"'
    r'( in the namespace "[\w-]+"| at the cluster scope)?'
    r'|^[\w.]+ "[\w.-]+" (not found|already exists)'
    r'|admission webhook "[\w.-]+" denied the request|failed calling webhook "[\w.-]+"'
    r"|ValidatingAdmissionPolicy '[\w.-]+'|exceeded quota: [\w.-]+|^etcdserver: [a-z ]+"
    r"|is waiting to start: [\w ]+|does not have a host assigned|dial tcp [\w.:\[\]-]+ [a-z/: ]+"
)


class _Cause(msgspec.Struct):
    field: str = ""


class _Details(msgspec.Struct):
    causes: list[_Cause] = []


class _Refusal(msgspec.Struct):
    reason: str = ""
    message: str = ""
    details: _Details | None = None


def path_of(resource: str, namespace: str = "", name: str | None = None) -> str:
    group = "/apis/batch/v1" if resource == "jobs" else "/api/v1"
    scope = f"/namespaces/{segment(namespace)}" if namespace else ""
    return f"{group}{scope}/{resource}" + ("" if name is None else f"/{segment(name)}")


def _own_account() -> dict[str, Any]:
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    if not host:
        raise ProviderError(
            Cause.SETTINGS, "in_cluster is set, but this is no pod: KUBERNETES_SERVICE_HOST is not set."
        )
    try:
        url = check_url(f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}")
    except ValueError as error:
        raise ProviderError(Cause.SETTINGS, f"Cannot use KUBERNETES_SERVICE_HOST and its port. {error}") from None
    return {"url": url, "token": {"file": str(ACCOUNT_FOLDER / "token")}, "ca_file": str(ACCOUNT_FOLDER / "ca.crt")}


class KubernetesApi(JsonApi):
    title = "Kubernetes"

    def __init__(self, config: Mapping[str, Any], deadline: Deadline) -> None:
        super().__init__({**config, **_own_account()} if config.get("in_cluster") else config, deadline)

    def items(self, resource: str, namespace: str = "", **selectors: str) -> list[msgspec.Raw]:
        def read(cursor: str | None) -> tuple[list[msgspec.Raw], str | None]:
            query = {"limit": PAGE_SIZE, "continue": cursor, **selectors}
            page = self.get(path_of(resource, namespace), wire.Page, query)
            return page.items or [], page.metadata.next or None

        for _ in range(LIST_TRIES):
            try:
                return all_pages(read)
            except ProviderError as error:
                if error.status != 410:
                    raise
        raise ProviderError(Cause.SERVER, f"The list of {resource} expired each time before its end (HTTP 410).")

    def one(self, resource: str, namespace: str, name: str, shape: type[T]) -> T | None:
        try:
            return self.get(path_of(resource, namespace, name), shape)
        except ProviderError as error:
            # A proxy's 404 says nothing about the object, and must not pass for its end.
            if error.status == 404 and f'"{name}" not found' in str(error):
                return None
            raise

    def patch(self, path: str, changes: Mapping[str, Any]) -> None:
        headers = {"Content-Type": "application/merge-patch+json"}
        self.call("PATCH", path, query={"fieldManager": MANAGER}, headers=headers, json=changes)

    def delete(self, path: str, uid: str) -> None:
        # Without the policy a Job goes and its pods keep their GPUs.
        self.call("DELETE", path, json={"propagationPolicy": "Background", "preconditions": {"uid": uid}})

    def error_message(self, reply: Reply) -> str:
        try:
            refusal = msgspec.json.decode(reply.body, type=_Refusal)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            return ""
        if harmless := _HARMLESS.search(refusal.message[:4000]):
            return harmless[0]
        fields = dict.fromkeys(cause.field for cause in (refusal.details.causes if refusal.details else ()))
        if refusal.reason == "Conflict" or "metadata.uid" in fields:
            return "it was changed or replaced a moment ago, so nothing was done. Look again"
        named = ", ".join(name for name in fields if re.fullmatch(r"[\w.\[\]]{1,100}", name))
        reason = refusal.reason if refusal.reason.isalpha() else ""
        return f"{reason} at {named}" if named else reason
