"""What a stand-in is, and what the shared contract suite asks of it."""

import json
from dataclasses import dataclass
from email.message import Message
from urllib.parse import parse_qs, urlsplit

from tests.support.loopback import LoopbackServer, send


@dataclass
class Request:
    method: str
    path: str  # still percent-encoded
    query: dict[str, list[str]]
    headers: Message
    body: bytes

    @property
    def json(self):
        return json.loads(self.body or "null")

    def param(self, name, default=None):
        return self.query.get(name, [default])[0]


class StandIn(LoopbackServer):
    """Stateful and strict. A new one has at least two live jobs in the feed `jobs`."""

    kind = ""
    paged = True  # False: its platform has no paging

    def __init__(self):
        self.requests = []
        self.fault = None  # a function of the request, whose reply, if it gives one, is sent instead
        super().__init__(self._respond)

    @property
    def writes(self):
        return [request for request in self.requests if request.method != "GET"]

    def _respond(self, handler):
        address = urlsplit(handler.path)
        body = handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        query = parse_qs(address.query, keep_blank_values=True)
        request = Request(handler.command, address.path, query, handler.headers, body)
        self.requests.append(request)
        reply = (self.fault and self.fault(request)) or self.answer(request)
        return reply(handler) if callable(reply) else send(handler, *reply)

    def hang(self, handler):
        self.closing.wait(120)

    def settings(self, **more):
        """Those of a provider that talks to it."""
        raise NotImplementedError

    def answer(self, request):
        """(status, body[, headers]), or a function that writes to the handler."""
        raise NotImplementedError

    def revoke(self):
        """From now on, refuses the credentials as its platform would."""
        raise NotImplementedError

    def clear(self):
        """Forgets every job."""
        raise NotImplementedError

    def crowd(self):
        """Adds live jobs until the adapter needs a second page, and returns their native ids."""
        raise NotImplementedError

    def is_later_page(self, request):
        raise NotImplementedError

    def page_forever(self):
        """From now on, every page of the job list says that there is another."""
        raise NotImplementedError

    def add_novelties(self):
        """Adds unknown fields to its records, and the state "hibernating" to one live job, whose id it returns."""
        raise NotImplementedError

    def corrupt(self):
        """Gives one live job's record a field of the wrong type, and returns its native id."""
        raise NotImplementedError
