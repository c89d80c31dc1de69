"""A light HTTP client, since it shares the cores with what it measures, and the table of figures."""

import gzip
import http.client
import math
import time
from typing import NamedTuple

IDLE_SECONDS = 20  # before the server closes a connection by itself


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes  # as sent
    ms: float

    @property
    def text(self):
        return (gzip.decompress(self.body) if self.headers["Content-Encoding"] == "gzip" else self.body).decode()


class Browser:
    """One kept connection."""

    def __init__(self, port, **headers):
        self.link = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        self.headers = {"Accept-Encoding": "gzip", **headers}
        self.used_at = time.perf_counter()

    def ask(self, path, headers=None, body=None):
        began = time.perf_counter()
        if began - self.used_at > IDLE_SECONDS:
            self.link.close()
        self.used_at = began
        self.link.request("GET" if body is None else "POST", path, body, self.headers | (headers or {}))
        reply = self.link.getresponse()
        return Reply(reply.status, reply.headers, reply.read(), 1000 * (time.perf_counter() - began))

    def get(self, path, headers=None, expected=200):
        reply = self.ask(path, headers)
        if reply.status != expected:
            raise SystemExit(f"{path} answered {reply.status}, not {expected}.")
        return reply


def refreshing(version):
    return {"HX-Request": "true", "X-Live-Version": version}


def p95(values):
    return sorted(values)[math.ceil(0.95 * len(values)) - 1]


def against(title, figure, most, unit):
    return title, f"{figure:,.1f} {unit}".replace(".0 ", " "), f"{most:,} {unit}", "yes" if figure <= most else "NO"


def print_table(heading, rows, columns=("", "Figure", "Target", "Met")):
    print(f"\n{heading}\n")
    for row in (columns, ["---"] * len(columns), *rows):
        print(f"| {' | '.join(row)} |", flush=True)
