"""The credentials that a site may put before an exporter or a Prometheus."""

import base64
from collections.abc import Mapping
from typing import Any

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.settings import Setting, read_secret

ACCESS_SETTINGS = (
    Setting("token", "secret", "Bearer token", "Only if the server asks for one."),
    Setting("user", "text", "User", "For basic authentication.", pattern=r"[^:]{1,128}", example="gpudeck"),
    Setting("password", "secret", "Password"),
)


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
