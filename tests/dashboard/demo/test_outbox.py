import pytest
from django.core.mail import send_mail

from dashboard.accounts.models import User
from dashboard.demo import outbox
from dashboard.links import site_address
from tests.dashboard.pages import HTMX
from tests.support.web import words


@pytest.fixture(autouse=True)
def demo(settings, tmp_path):
    settings.DEMO, settings.HOME, settings.EMAIL_BACKEND = True, tmp_path, "dashboard.demo.outbox.Backend"


@pytest.mark.parametrize(("role", "seen"), [("viewer", []), ("operator", ["own"]), ("admin", ["own", "other"])])
def test_people_read_their_own_mail_and_admins_all(role, seen, browse):
    client = browse(role)
    User.objects.exclude(role="viewer").update(email="own@example.org")
    for name in ("own", "other"):
        send_mail(f"For {name}", "Text", None, [f"{name}@example.org"])
    for headers in ({}, HTMX):
        page = words(client.get("/outbox/", headers=headers))
        assert [name for name in ("own", "other") if f"For {name}" in page] == seen


def test_a_mail_is_text_with_links_only_to_our_pages(browse):
    site = site_address()
    send_mail("<b>", f"<i> {site}/jobs/7/ {site}//elsewhere/ {site}/\\elsewhere", None, ["a@example.org"])
    page = browse("admin").get("/outbox/", headers=HTMX).text
    assert "&lt;b&gt;" in page and "&lt;i&gt;" in page and 'href="/jobs/7/"' in page
    assert 'href="//' not in page and 'href="/\\' not in page


def test_it_keeps_only_the_newest(monkeypatch):
    monkeypatch.setattr(outbox, "MAILS_KEPT", 2)
    for number in range(3):
        send_mail(str(number), "x" * 2 * outbox.MAX_BODY, None, ["a@example.org"])
    assert [(mail.subject, len(mail.body) < outbox.MAX_BODY + 100) for mail in outbox.mails()] == [
        ("2", True),
        ("1", True),
    ]
