"""Questions before what cannot be undone, requests that fail, and reloading a page that shows a secret."""

from django.contrib.sessions.models import Session
from playwright.sync_api import expect

from dashboard.accounts.models import ApiToken
from dashboard.wall.models import Display
from fleet.providers.base import Ability
from jobs.models import Job
from tests.support.browser import advance, visit
from tests.support.deck import PASSWORD
from tests.support.scripted import batch

HTML = {"Content-Type": "text/html"}


def test_a_failed_request_says_so_and_keeps_what_was_typed(provider, page, open_as, server):
    open_as("admin", f"/providers/{provider.pk}/")
    save, failure = page.get_by_role("button", name="Save"), page.locator(".failure")
    page.get_by_label("Poll interval").fill("45")

    def fails_with(text):
        save.click()
        expect(failure).to_contain_text(text)
        expect(failure).to_be_in_viewport()
        expect(page.locator(".htmx-request")).to_have_count(0)

    page.route(page.url, lambda route: route.abort())
    fails_with("could not be reached")
    page.unroute(page.url)
    for status, text in (("502 Bad Gateway", "restarting"), ("200 OK", "other than"), ("404 Not Found", "no longer")):
        server.intercept = lambda environ, status=status: (status, HTML, b"<html>Proxy")
        fails_with(text)
    server.intercept = lambda environ: server.closing.wait() and ("200 OK", HTML, b"")
    with page.expect_request(page.url):
        save.click()
    advance(page, 61)
    expect(failure).to_contain_text("did not answer in time")
    server.intercept = lambda environ: None
    page.context.clear_cookies(name="csrftoken")
    fails_with("has expired")
    Session.objects.all().delete()
    fails_with("signed out")

    with page.context.expect_page() as opened:
        failure.get_by_role("link").click()
    opened.value.get_by_label("Username").fill("admin")
    opened.value.get_by_label("Password").fill(PASSWORD)
    opened.value.get_by_role("button", name="Sign in").click()
    opened.value.wait_for_url(page.url)
    opened.value.close()
    save.click()
    page.wait_for_url("**/providers/")
    provider.refresh_from_db()
    assert provider.settings["interval"] == 45

    advance(page, 0.01)
    page.route("**/pause/", lambda route: route.abort())
    page.get_by_role("button", name="Pause").click()
    expect(failure).to_contain_text("may not have been done")
    advance(page)
    page.get_by_role("button", name="Dismiss").click()
    expect(failure).to_have_count(0)

    page.route("**/search/*", lambda route: route.abort(), times=1)
    for typed, failures in (("gpu", 1), ("gpu0", 0)):
        page.locator("#search input").fill(typed)
        advance(page, 0.2)
        expect(page.locator("#search .failure")).to_have_count(failures)


def test_a_dialog_outlasts_its_sign_in(script, poll, page, open_as):
    script.jobs, script.abilities = [batch("1")], {"stop": Ability()}
    poll("jobs")
    open_as("admin", f"/jobs/{Job.objects.get().pk}/")
    page.get_by_role("button", name="Stop").click()
    page.get_by_label("Reason").fill("Wrong data")
    Session.objects.all().delete()
    advance(page, 6)
    expect(page.locator("#dialog .failure")).to_contain_text("signed out")
    with page.expect_response(lambda response: response.request.method == "POST"):
        page.locator("#dialog .go").click()
    advance(page, 6)
    expect(page.locator("#dialog .failure")).to_contain_text("signed out")
    expect(page.get_by_label("Reason")).to_have_value("Wrong data")


def test_secrets_survive_a_reload_and_end_only_after_a_question(page, open_as, server):
    open_as("admin", "/accounts/")
    page.get_by_label("What it is for").fill("<b>nightly?")
    page.get_by_role("button", name="Make token").click()
    secret = page.locator(".secret").inner_text()
    page.wait_for_load_state()
    assert page.reload().request.method == "GET"
    assert (ApiToken.objects.count(), secret in page.content()) == (1, False)

    revoke, question = page.locator("main").get_by_role("button", name="Revoke"), page.get_by_role("alertdialog")
    for key in ("Enter", "Escape"):
        revoke.press("Enter")
        expect(question).to_contain_text("(<b>nightly?)?")
        expect(question.get_by_role("button", name="Cancel")).to_be_focused()
        page.keyboard.press(key)
        expect(revoke).to_be_focused()
        advance(page, 0.1)
        expect(page.locator("#question")).to_have_count(0)
    assert ApiToken.holder(secret)
    revoke.press("Enter")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("is revoked")

    Display.add("Lobby")
    visit(page, f"{server.url}/displays/{Display.objects.get().pk}/")
    page.get_by_role("button", name="New link").click()
    question.get_by_role("button", name="New link").click()
    link = page.locator(".secret").inner_text()
    page.wait_for_load_state()
    assert page.reload().request.method == "GET"
    assert Display.opened_by(link.split("/")[-2])
    page.get_by_role("button", name="Revoke").click()
    question.get_by_role("button", name="Revoke").click()
    expect(page.get_by_role("status")).to_contain_text("is revoked")
