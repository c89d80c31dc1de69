"""A stand-in for Prometheus's query API."""

import time
from urllib.parse import parse_qsl

from tests.support.loopback import LoopbackServer, send


class FakePrometheus(LoopbackServer):
    """Knows only DCGM_FI_DEV_GPU_UTIL, and tells the adapter's queries apart by how they start."""

    def __init__(self):
        self.series, self.down, self.requests = [], [], []
        self.ahead, self.reply, self.extra = 0, None, {}
        super().__init__(self.respond)

    def add(self, node, age=1, value=50, **labels):
        self.series.append(({"job": "gpus", "instance": f"{node}:9400", "gpu": "0", **labels}, age, value))

    def respond(self, handler):
        form = dict(parse_qsl(handler.rfile.read(int(handler.headers.get("Content-Length", 0))).decode()))
        self.requests.append((handler.path, handler.headers, form))
        query, now = form.get("query", ""), float(form.get("time", time.time() + self.ahead))
        named = {"__name__": "DCGM_FI_DEV_GPU_UTIL"}
        answers = {
            "vector": [({}, now)],
            "{": [(labels | named, value) for labels, _, value in self.series],
            "max": [(labels, now - age) for labels, age, _ in self.series],
            "up": [(labels, 0) for labels in self.down],
            "count": [(named, len(self.series))],
        }
        found = next((pairs for start, pairs in answers.items() if query.startswith(start)), [])
        result = [{"metric": labels, "value": [now, str(value)]} for labels, value in found]
        if "step" in form:
            moments = range(int(form["start"]), int(form["end"]) + 1, int(form["step"]))
            result = [{"metric": labels, "values": [[at, str(value)] for at in moments]} for labels, value in found]
        send(handler, *self.reply or (200, {"status": "success", "data": {"result": result}, **self.extra}))
