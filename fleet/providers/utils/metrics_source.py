"""What the exporter and Prometheus adapters share: their credentials, and the findings of a connection test."""

import base64
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.reports import Finding, GpuReading, Metrics, host_name
from fleet.providers.settings import Setting, read_secret
from fleet.providers.utils.text import counted

ACCESS_SETTINGS = (
    Setting("token", "secret", "Bearer token", "Only if the server asks for one."),
    Setting("user", "text", "User", "For basic authentication.", pattern=r"[^:]{1,128}", example="gpudeck"),
    Setting("password", "secret", "Password"),
)

MAX_LISTED = 5  # names or failures in a connection test
_HEALTH_SIGNALS: dict[str, Callable[[GpuReading], object]] = {
    "XID errors": lambda gpu: gpu.xid_counts if gpu.xid is None else gpu.xid,
    "ECC errors": lambda gpu: gpu.ecc_uncorrected,
    "throttling": lambda gpu: gpu.throttle,
}


def access_problems(values: Mapping[str, Any]) -> dict[str, str]:
    if "token" in values and "user" in values:
        return {"token": "Give a token, or a user and a password, not both."}
    if ("user" in values) != ("password" in values):
        return {"password" if "user" in values else "user": "Basic authentication needs a user and a password."}
    if {"token", "user"} & values.keys() and "authorization" in map(str.lower, values.get("headers", ())):
        return {"headers": "The token or the password already sets Authorization."}
    return {}


def access_headers(config: Mapping[str, Any]) -> dict[str, str]:
    headers = {name: read_secret(f"the header {name}", value) for name, value in (config.get("headers") or {}).items()}
    if config.get("token"):
        headers["Authorization"] = f"Bearer {read_secret('token', config['token'])}"
    elif config.get("user"):
        pair = f"{config['user']}:{read_secret('password', config['password'])}"
        headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    return headers


def require_access(status: int, who: str) -> None:
    if status == 401:
        raise ProviderError(Cause.AUTH, f"{who} refused the credentials, or wants some (HTTP 401).")
    if status == 403:
        raise ProviderError(Cause.FORBIDDEN, f"{who} does not let these credentials read metrics (HTTP 403).")


def metrics_findings(report: Metrics) -> list[Finding]:
    gpus = [gpu for reading in report.readings for gpu in reading.gpus or ()]
    nodes = sorted({host_name(reading.node) for reading in report.readings if reading.gpus})
    hosts = {host_name(reading.node) for reading in report.readings if reading.host}
    findings = []
    if gpus:
        models = Counter(gpu.model or "of unknown model" for gpu in gpus).most_common(MAX_LISTED)
        where = ", ".join(nodes[:MAX_LISTED]) + (", …" if len(nodes) > MAX_LISTED else "")
        what = ", ".join(f"{count:,} {model}" for model, count in models)
        text = f"Found {counted(len(gpus), 'GPU')} on {counted(len(nodes), 'node')} ({where}): {what}."
        if missing := [name for name, value in _HEALTH_SIGNALS.items() if all(value(gpu) is None for gpu in gpus)]:
            text += f" Not collected: {', '.join(missing)}."
        findings.append(Finding("ok", text))
    else:
        findings.append(Finding("warning", "Found no GPU metrics."))
    if hosts:
        findings.append(Finding("ok", f"Found host metrics for {counted(len(hosts), 'node')}."))
    findings += [Finding("warning", f"{item.source}: {item.message}") for item in report.failures[:MAX_LISTED]]
    if len(report.failures) > MAX_LISTED:
        findings.append(Finding("warning", f"{counted(len(report.failures) - MAX_LISTED, 'more target')} failed."))
    return findings
