from tests.support.deck import PASSWORD

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def launch(playwright, chromium):
    return playwright.chromium.launch(executable_path=chromium, args=QUIET)


def sign_in(page, deck, name, path="/"):
    page.goto(deck.url + path)
    page.get_by_label("Username").fill(name)
    page.get_by_label("Password").fill(PASSWORD)
    page.get_by_role("button", name="Sign in").click()
    page.wait_for_url(deck.url + path)
