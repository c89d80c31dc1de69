"""The real application on loopback, in this process, behind a proxy that a test can break."""

import threading
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from django.core.handlers.wsgi import WSGIHandler
from django.db import connections

_OVERFLOWING = """() => {
  const found = [], root = document.documentElement;
  if (root.scrollWidth > innerWidth || root.scrollHeight > innerHeight) found.push("the page scrolls");
  for (const element of document.querySelectorAll("main *:not(svg *)")) {
    if (!element.checkVisibility()) continue;
    const box = element.getBoundingClientRect();
    const holder = element.parentElement.closest(".rows > li, .rows, .bands, .queue, .chart, .panel, main");
    const room = holder.getBoundingClientRect();
    const beyond = Math.max(room.left - box.left, room.top - box.top, box.right - room.right, box.bottom - room.bottom);
    const shortened = getComputedStyle(element).textOverflow === "ellipsis";
    const spills = element.clientWidth && element.scrollWidth > element.clientWidth + 1;
    if (beyond > 1.5 || (spills && !shortened)) found.push(element.outerHTML.slice(0, 120));
  }
  return found.slice(0, 5);
}"""


def overflowing(page):
    """The elements that stick out of their row, their panel or the screen."""
    return page.evaluate(_OVERFLOWING)


def refresh(page):
    """Has the wall ask now, as it does when the network comes back."""
    page.evaluate("dispatchEvent(new Event('online'))")


class _Quiet(WSGIRequestHandler):
    def log_message(self, *args):
        pass


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True
    request_queue_size = 64

    def handle_error(self, request, client_address):
        pass  # a browser that has hung up


class LiveServer:
    def __init__(self):
        self.intercept = lambda environ: None  # or (status, headers, body) in place of the application's answer
        self.referers = []
        self.closing = threading.Event()
        self._application = WSGIHandler()
        self._server = _Server(("127.0.0.1", 0), _Quiet)
        self._server.set_app(self._respond)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def _respond(self, environ, start_response):
        self.referers += filter(None, [environ.get("HTTP_REFERER")])
        try:
            if answer := self.intercept(environ):
                status, headers, body = answer
                start_response(status, list(headers.items()))
                return [body]
            return self._application(environ, start_response)
        finally:
            connections.close_all()

    def close(self):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()
