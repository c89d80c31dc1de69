"""The page of the demo's outbox."""

import re

from django.conf import settings
from django.http import Http404, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_safe

from dashboard.accounts.permissions import SignedInRequest
from dashboard.demo.outbox import MAILS_KEPT, mails
from dashboard.links import site_address


@require_safe
def outbox(request: SignedInRequest) -> HttpResponse:
    """Each person reads the mail to their own address. Admins read all of it, as they do the log of messages."""
    if not settings.DEMO:
        raise Http404("Only the demo has an outbox.")
    user = request.user
    shown = [mail for mail in mails() if user.is_admin or user.email in mail.to]
    # Only our own addresses become links. Every second piece is the path of one.
    ours = re.compile(rf"{re.escape(site_address())}(/(?!/)[^\s\\]*)")
    context = {"mails": [(mail, ours.split(mail.body)) for mail in shown], "site": site_address(), "kept": MAILS_KEPT}
    return render(request, "demo/mails.html" if request.htmx else "demo/outbox.html", context)
