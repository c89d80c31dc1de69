"""A pre-pull's log: Hydra names its pods, and Kpanda has what they wrote."""

from collections.abc import Sequence

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.hydra import schemas
from fleet.providers.hydra.client import HydraClient, kpanda_path, redact
from fleet.providers.hydra.jobs import PrePullReader
from fleet.providers.reports import JobReport, LogTail
from fleet.providers.utils.text import parse_time

PAGE_LINES = 500


def read_log(prepulls: PrePullReader, job: JobReport, part: str, max_bytes: int) -> LogTail:
    record = prepulls.find(job)  # for its source's credentials, which the log may repeat
    if record is None or record.created != job.ref["created"]:
        raise ProviderError(Cause.NOT_FOUND, "Hydra no longer has this pre-pull.")
    cluster = record.place.cluster
    pods = prepulls.client.items(f"{prepulls.path_of(job)}/pods", schemas.Pod)
    parts = {
        f"{pod.name}/{container.name}".rstrip("/"): (pod, container.name)
        for pod in sorted(pods, key=lambda pod: _time_sort_key(pod.creation_timestamp or ""), reverse=True)
        if pod.cluster in ("", cluster)
        for container in pod.containers or [schemas.Container()]
    }
    if not parts:
        raise ProviderError(Cause.NOT_FOUND, "This pre-pull has no pod now, and its log can only be found by its pod.")
    part = part if part in parts else next(iter(parts))
    pod, container = parts[part]
    path = kpanda_path(cluster, "namespaces", pod.namespace or record.item.namespace, "pods", pod.name, "log")
    lines, total = _newest_lines(prepulls.client, path, container)
    data = redact("".join(line.log.removesuffix("\n") + "\n" for line in lines), record.item.source).encode()
    cut = total > len(lines) or len(data) > max_bytes
    return LogTail(text=data[-max_bytes:].decode(errors="ignore"), cut=cut, part=part, parts=tuple(parts))


def _newest_lines(client: HydraClient, path: str, container: str) -> tuple[list[schemas.LogLine], int]:
    """Oldest first, and how many there are in all. Kpanda's order is not published, so the times decide it."""

    def page(number: int) -> schemas.Log:
        return client.get(path, schemas.Log, {"container": container or None, "page": number, "pageSize": PAGE_LINES})

    first = page(1)
    head = first.data or []
    if _newest_first(head):
        return head[::-1], first.total
    if not head or first.total <= len(head):
        return head, first.total
    last = -(-first.total // len(head))
    tail = [line for number in (last - 1, last) for line in (head if number == 1 else page(number).data or [])]
    return head[::-1] if _newest_first(head + tail) else tail, first.total


def _newest_first(lines: Sequence[schemas.LogLine]) -> bool:
    return bool(lines) and _time_sort_key(lines[0].time_stamp) > _time_sort_key(lines[-1].time_stamp)


def _time_sort_key(stamp: str) -> tuple[float, int, str]:
    """Sorts RFC 3339 times, and counts since the epoch in any unit."""
    at = parse_time(stamp)
    return at.timestamp() if at else 0, len(stamp), stamp
