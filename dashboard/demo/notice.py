"""Says that it is a demo on the pages that cannot say so themselves: Django's admin, the API's docs, error pages."""

import re

from django.http import HttpResponse
from django.templatetags.static import static

_BODY = re.compile(rb"<body\b[^>]*>")
_SAID = b'class="simulated"'


def add_notice(response: HttpResponse) -> None:
    if response.streaming or not response.get("Content-Type", "").startswith("text/html") or _SAID in response.content:
        return
    sheet = f'<link rel="stylesheet" href="{static("css/demo.css")}">'
    notice = f'{sheet}<p class="simulated" role="note">Demo: everything here is simulated.</p>'.encode()
    response.content = _BODY.sub(lambda tag: tag[0] + notice, response.content, count=1)
    if "Content-Length" in response:
        response["Content-Length"] = len(response.content)
