"""Declaring a provider's settings, checking what people give for them, and reading secrets and their expiry."""

import difflib
import os
import re
import ssl
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal

import httpx
import webencodings

from fleet.providers.errors import Cause, ProviderError

MAX_TEXT = 2_000
MAX_SECRET = 16_000
MAX_PEM = 500_000
MAX_TARGET_LINES = 5_000
MAX_HEADERS = 20
MAX_RACKS_TEXT = 100_000

# The kubelet replaces a pod's token after this share of its life, or after a day, when it next looks at the pod.
KUBELET_SHARE = 0.8
KUBELET_MAX_SECONDS = 86_400
KUBELET_LAG_SECONDS = 120

_HEADER_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}")
_OWN_HEADERS = ("accept-encoding", "connection", "content-length", "content-type", "transfer-encoding")

SettingType = Literal["text", "url", "secret", "integer", "flag", "command", "path", "pem", "targets", "racks"]


@dataclass(frozen=True)
class Setting:
    name: str
    type: SettingType
    label: str
    help: str = ""
    required: bool = False
    default: Any = None
    minimum: int = 0
    maximum: int = 1_000_000
    pattern: str = ""  # for text, with `example` to show when it does not match
    example: str = ""
    headers: bool = False  # for a secret: it is a table of HTTP headers, and each value is a secret
    server_only: bool = False  # runs a command or reads a file on the server, so never set from the web
    keeps_facts: bool = False  # what the adapter has learned stays true when this changes
    advanced: bool = False  # a first connection does not need it, so the form folds it away


# How far back a hosted platform's ended jobs are imported.
HISTORY_SETTING = Setting(
    "history_days", "integer", "History to import", "Days of ended jobs.", default=365, maximum=3650
)


def import_cutoff(config: Mapping[str, Any]) -> datetime:
    return datetime.now(UTC) - timedelta(days=config[HISTORY_SETTING.name])


class SettingsError(Exception):
    def __init__(self, problems: Mapping[str, str]) -> None:
        super().__init__("\n".join(f"{key}: {text}" for key, text in problems.items()))
        self.problems = dict(problems)


def nearest(word: str, choices: Iterable[str]) -> str:
    """A hint for a mistyped word."""
    options = sorted(choices)
    close = difflib.get_close_matches(word.lower().replace("-", "_"), options, n=1, cutoff=0.5)
    return f"Did you mean '{close[0]}'?" if close else f"Valid: {', '.join(options)}."


def clean_settings(declared: Sequence[Setting], given: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The given settings in normal form. Relative paths start at `folder`."""
    by_name = {setting.name: setting for setting in declared}
    values: dict[str, Any] = {}
    problems: dict[str, str] = {}
    for key, value in given.items():
        if key not in by_name:
            problems[key] = f"Unknown setting. {nearest(key, by_name)}"
        elif value is not None and value != "":
            try:
                values[key] = _CLEANERS[by_name[key].type](value, by_name[key], folder)
            except ValueError as error:
                problems[key] = str(error)
    for setting in declared:
        if setting.required and setting.name not in values:
            problems.setdefault(setting.name, "This setting is required.")
    if problems:
        raise SettingsError(problems)
    return values


def read_secret(name: str, source: str | Mapping[str, str]) -> str:
    """The secret's present value: files and variables are read at each use."""
    if isinstance(source, str):
        return source
    if "env" in source:
        where, text = f"the variable {source['env']}", os.environ.get(source["env"], "")
    else:
        where = f"the file {source['file']}"
        try:
            with Path(source["file"]).open("rb") as file:
                text = decode_text(file.read(4 * MAX_SECRET))
        except (OSError, UnicodeError) as error:
            detail = error.strerror if isinstance(error, OSError) else "it is not text"
            raise ProviderError(Cause.SETTINGS, f"Cannot read {name} from {where}: {detail}.") from None
    try:
        return _secret_text(text)
    except ValueError as error:
        raise ProviderError(Cause.SETTINGS, f"Cannot read {name} from {where}. {error}") from None


def jwt_expiry(source: str | Mapping[str, str]) -> datetime | None:
    """When a bearer token stops working. None unless it is a JWT that says so, and while it is being renewed."""
    import jwt  # loads cryptography, which every terminal command would otherwise wait for

    try:
        claims = jwt.decode(read_secret("token", source), options={"verify_signature": False})
        if not isinstance(source, str) and "file" in source and _kubelet_renews(claims):
            return None
        return datetime.fromtimestamp(claims["exp"], UTC)
    except (jwt.PyJWTError, ProviderError, KeyError, TypeError, ValueError, OverflowError, OSError):
        return None


def _kubelet_renews(claims: Mapping[str, Any]) -> bool:
    """Its tokens name their pod. One that is overdue is a copy, or its kubelet has stopped."""
    if "pod" not in claims.get("kubernetes.io", ()):
        return False
    renewed_after = min(KUBELET_SHARE * (claims["exp"] - claims["iat"]), KUBELET_MAX_SECONDS)
    return bool(time.time() < claims["iat"] + renewed_after + KUBELET_LAG_SECONDS)


def decode_text(data: bytes) -> str:
    """Text as editors and PowerShell save it: UTF-8, or what its byte order mark says. Nothing is guessed."""
    return webencodings.decode(data, "utf-8", "strict")[0]


def _string(value: Any, limit: int = MAX_TEXT) -> str:
    if not isinstance(value, str):
        raise ValueError("Give this as text, in quotes.")
    if len(value) > limit:
        raise ValueError(f"This is longer than {limit:,} characters.")
    return value.strip().strip("\ufeff")


def _text(value: Any, setting: Setting, folder: Path) -> str:
    text = _string(value)
    if not text.isprintable() or (setting.pattern and not re.fullmatch(setting.pattern, text, re.ASCII)):
        raise ValueError(f"{text[:60]!r} is not valid here." + (setting.example and f" Example: {setting.example}"))
    return text


def _url(value: Any, setting: Setting, folder: Path) -> str:
    return check_url(_string(value).rstrip("/"))


def check_url(text: str) -> str:
    try:
        url = httpx.URL(text)
        url.raw_host.decode().encode("idna")  # as the resolver does, which refuses an empty or overlong label
    except (httpx.InvalidURL, UnicodeError):
        raise ValueError("This is not a valid address: check its host and port.") from None
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("The address must start with http:// or https:// and name a host.")
    if url.userinfo or url.query or url.fragment:
        raise ValueError("The address must not hold a user name, a password, a '?' or a '#'.")
    if " " in text or (url.port or 0) > 65535:
        raise ValueError("This is not a valid address: check its host and port.")
    return text


def _secret_text(value: Any) -> str:
    text = _string(value, MAX_SECRET)
    if not text:
        raise ValueError("It is empty or not set.")
    if not (text.isascii() and text.isprintable()):
        raise ValueError("A secret must be a single line of plain ASCII characters.")
    return text


def _secret(value: Any, setting: Setting, folder: Path) -> Any:
    return (_headers if setting.headers else _one_secret)(value, setting, folder)


def _one_secret(value: Any, setting: Setting, folder: Path) -> str | dict[str, str]:
    if not isinstance(value, Mapping):
        return _secret_text(value)
    for key in value:
        if key not in ("env", "file"):
            raise ValueError(f"Unknown key '{key}'. {nearest(key, ('env', 'file'))}")
    if len(value) != 1:
        raise ValueError('Give a string, { env = "NAME" } or { file = "PATH" }.')
    if "file" in value:
        return {"file": _path(value["file"], setting, folder)}
    return {"env": _text(value["env"], setting, folder)}


def _headers(value: Any, setting: Setting, folder: Path) -> dict[str, str | dict[str, str]]:
    """From a table, or from the web form's lines. No message quotes them, since a misplaced value is a secret."""
    if isinstance(value, str):
        lines = [line.partition(":") for line in _string(value, MAX_SECRET).splitlines() if line.strip()]
        value = {name.strip(): text for name, _, text in lines}
    shape = 'Give one "Name: value" a line, or in a file a table: { X-Scope-OrgID = "lab" }.'
    if not isinstance(value, Mapping) or {"env", "file"} & value.keys():
        raise ValueError(shape)
    if len(value) > MAX_HEADERS:
        raise ValueError(f"Give at most {MAX_HEADERS} headers.")
    for name, text in value.items():
        if not _HEADER_NAME.fullmatch(name) or text == "":
            raise ValueError(shape)
        if name.lower() in _OWN_HEADERS:
            raise ValueError(f"gpudeck sets {name} itself.")
    return {name: _one_secret(text, setting, folder) for name, text in value.items()}


def _targets(value: Any, setting: Setting, folder: Path) -> list[str | dict[str, str]]:
    """From a list, or from the web form's lines. The adapter checks the addresses, once their ranges are expanded."""
    entries = [line for line in value.splitlines() if line.strip()] if isinstance(value, str) else value
    if not isinstance(entries, list) or not 0 < len(entries) <= MAX_TARGET_LINES:
        raise ValueError(f'Give a list of 1 to {MAX_TARGET_LINES:,} addresses. Example: ["{setting.example}"]')
    return [_target(entry, setting, folder) for entry in entries]


def _target(entry: Any, setting: Setting, folder: Path) -> str | dict[str, str]:
    if isinstance(entry, Mapping):
        for key in entry:
            if key not in ("url", "node"):
                raise ValueError(f"Unknown key '{key}'. {nearest(key, ('url', 'node'))}")
        if not _string(entry.get("url", "")):
            raise ValueError("Each table needs a url.")
        entry = f"{entry['url']} {_string(entry.get('node', ''))}"
    words = [_text(word, setting, folder) for word in _string(entry).split()]
    if len(words) == 1:
        return words[0]
    if len(words) != 2 or not re.fullmatch(r"[\w.,\[\]-]{1,255}", words[1]):
        raise ValueError("A target is one address, and if needed a node's name. Neither may hold a space.")
    return {"url": words[0], "node": words[1]}


def target_lines(targets: Iterable[str | Mapping[str, str]]) -> list[str]:
    return [target if isinstance(target, str) else f"{target['url']} {target['node']}" for target in targets]


def _racks(value: Any, setting: Setting, folder: Path) -> str:
    """From the web form's lines, or from a table of host lists. `fleet.config` checks the lines."""
    if isinstance(value, Mapping):
        if any(":" in rack for rack in value):
            raise ValueError("A rack's name cannot hold a colon.")
        value = "\n".join(
            f"{rack}: {' '.join(_string(hosts, MAX_RACKS_TEXT).split())}" for rack, hosts in value.items()
        )
    return "\n".join(_string(value, MAX_RACKS_TEXT).splitlines())


def _integer(value: Any, setting: Setting, folder: Path) -> int:
    if not re.fullmatch(r"-?[0-9]{1,12}(\.0*)?", str(value).strip()):
        raise ValueError(f"Give a whole number, not {str(value)[:30]!r}.")
    number = int(float(value))
    if not setting.minimum <= number <= setting.maximum:
        raise ValueError(f"Give a number from {setting.minimum:,} to {setting.maximum:,}.")
    return number


def _flag(value: Any, setting: Setting, folder: Path) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise ValueError("Give true or false.")
    return str(value).lower() == "true"


def _command(value: Any, setting: Setting, folder: Path) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(word, str) and word.isprintable() for word in value):
        raise ValueError(f"Give a list of words. Example: {setting.example}")
    # Workers run in another folder, so a program given by a relative path is pinned down here.
    if value and value[0].startswith(("./", "../", "~/")):
        return [_path(value[0], setting, folder), *value[1:]]
    return value


def _path(value: Any, setting: Setting, folder: Path) -> str:
    # Links are kept unresolved: secret mounts rotate by moving one.
    path = folder.absolute() / Path(_string(value)).expanduser()
    if not path.is_file():
        raise ValueError(f"There is no file at {path}.")
    return str(path)


def _pem(value: Any, setting: Setting, folder: Path) -> str:
    text = _string(value, MAX_PEM).replace("\r\n", "\n")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (ssl.SSLError, TypeError, ValueError):
        raise ValueError("This is not a PEM certificate. It should start with -----BEGIN CERTIFICATE-----.") from None
    if "PRIVATE KEY" in text:
        raise ValueError("This holds a private key. Paste the certificate alone.")
    return text


_CLEANERS: dict[SettingType, Callable[[Any, Setting, Path], Any]] = {
    "text": _text,
    "url": _url,
    "secret": _secret,
    "integer": _integer,
    "flag": _flag,
    "command": _command,
    "path": _path,
    "pem": _pem,
    "targets": _targets,
    "racks": _racks,
}
