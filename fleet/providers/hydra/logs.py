"""A pre-pull's log: Hydra names its pods, and Kpanda has what they wrote."""

from collections.abc import Sequence

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.hydra import wire
from fleet.providers.hydra.api import HydraApi, kpanda_path
from fleet.providers.hydra.prepulls import PrePulls
from fleet.providers.hydra.redaction import redact
from fleet.providers.reports import JobReport, LogTail
from fleet.providers.utils.text import parse_time

PAGE_LINES = 500


def read_log(prepulls: PrePulls, job: JobReport, part: str, max_bytes: int) -> LogTail:
    found = prepulls.find(job)  # for its source's credentials, which the log may repeat
    if found is None or found.created != job.ref["created"]:
        raise ProviderError(Cause.NOT_FOUND, "Hydra no longer has this pre-pull.")
    cluster = found.place.cluster
    pods = prepulls.api.items(f"{prepulls.path_of(job)}/pods", wire.Pod)
    parts = {
        f"{pod.name}/{container.name}".rstrip("/"): (pod, container.name)
        for pod in sorted(pods, key=lambda pod: _position(pod.creation_timestamp or ""), reverse=True)
        if pod.cluster in ("", cluster)
        for container in pod.containers or [wire.Container()]
    }
    if not parts:
        raise ProviderError(Cause.NOT_FOUND, "This pre-pull has no pod now, and its log can only be found by its pod.")
    part = part if part in parts else next(iter(parts))
    pod, container = parts[part]
    path = kpanda_path(cluster, "namespaces", pod.namespace or found.item.namespace, "pods", pod.name, "log")
    lines, total = _newest_lines(prepulls.api, path, container)
    data = redact("".join(line.log.removesuffix("\n") + "\n" for line in lines), found.item.source).encode()
    cut = total > len(lines) or len(data) > max_bytes
    return LogTail(text=data[-max_bytes:].decode(errors="ignore"), cut=cut, part=part, parts=tuple(parts))


def _newest_lines(api: HydraApi, path: str, container: str) -> tuple[list[wire.LogLine], int]:
    """Oldest first, and how many there are in all. Kpanda's order is not published, so the times tell it."""

    def page(number: int) -> wire.Log:
        return api.get(path, wire.Log, {"container": container or None, "page": number, "pageSize": PAGE_LINES})

    first = page(1)
    head = first.data or []
    if _newest_first(head):
        return head[::-1], first.total
    if not head or first.total <= len(head):
        return head, first.total
    last = -(-first.total // len(head))
    tail = [line for number in (last - 1, last) for line in (head if number == 1 else page(number).data or [])]
    return head[::-1] if _newest_first(head + tail) else tail, first.total


def _newest_first(lines: Sequence[wire.LogLine]) -> bool:
    return bool(lines) and _position(lines[0].time_stamp) > _position(lines[-1].time_stamp)


def _position(stamp: str) -> tuple[float, int, str]:
    """Sorts RFC 3339 times, and counts since the epoch in any unit."""
    at = parse_time(stamp)
    return at.timestamp() if at else 0, len(stamp), stamp
