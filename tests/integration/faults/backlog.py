"""The messages that wait for a poll worker, in either broker."""

import redis

from fleet.broker import POLL_QUEUE


def waiting(site):
    if site.redis:
        with redis.Redis.from_url(site.redis.url) as client:
            return client.llen(POLL_QUEUE)
    return len(_files(site))


def multiply(site, times):
    """As if beat had sent each of them so many times more."""
    if site.redis:
        with redis.Redis.from_url(site.redis.url) as client:
            client.rpush(POLL_QUEUE, *client.lrange(POLL_QUEUE, 0, -1) * times)
        return
    for path, message in [(path, path.read_bytes()) for path in _files(site)]:
        for copy in range(times):
            path.with_stem(f"{path.stem}-{copy}").write_bytes(message)


def _files(site):
    return list((site.folder / "home/broker" / POLL_QUEUE).glob("*.msg"))
