"""Single sign-on in a browser, against a real OpenID provider, behind nginx with TLS and a path prefix."""

import json
import os
import subprocess

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.browser import sign_in
from tests.support.ports import free_port
from tests.support.proxied import proxied
from tests.support.tools import ROOT, program, wait_for

SCRIPT = ROOT / "tests" / "lab" / "oidc"


@pytest.fixture
def site(tmp_path):
    for name in ("npm", "node", "curl", "flock"):
        program(name)
    with proxied(tmp_path) as deck:
        lab = {"LAB_PORT": str(free_port()), "LAB_CALLBACK": f"{deck.url}/accounts/sso/callback/"}
        subprocess.run([SCRIPT, "up", tmp_path / "idp"], env=os.environ | lab, check=True)
        try:
            told = dict(line.split("=", 1) for line in (tmp_path / "idp" / "env").read_text().splitlines())
            options = {"ISSUER": told["URL"], "CLIENT_ID": "gpudeck", "CLIENT_SECRET": told["SECRET"], "NAME": "Campus"}
            options |= {"RESEARCHER_GROUPS": "students, staff", "OPERATOR_GROUPS": "hpc-ops"}
            deck.env |= {f"GPUDECK_OIDC_{name}": value for name, value in options.items()}
            deck.add_user("root", "admin")
            deck.start_unit("gpudeck-web")
            with deck.client() as probe:
                wait_for(lambda: probe.get(f"{deck.url}/healthz").status_code == 200, "the web server", 180)
            yield deck
        finally:
            subprocess.run([SCRIPT, "down", tmp_path / "idp"], check=True)


def begin(tab, site, path):
    tab.goto(site.url + path)
    tab.get_by_role("link", name="Continue with Campus").click()


def enter(tab, site, login, path="/accounts/", **claims):
    (site.folder / "idp" / "state" / "people.json").write_text(json.dumps({login: claims}))
    tab.context.clear_cookies()
    begin(tab, site, path)
    tab.locator("[name=login]").fill(login)
    tab.locator("[name=password]").fill("anything")
    tab.get_by_role("button", name="Sign-in").click()
    tab.get_by_role("button", name="Continue").click()
    tab.wait_for_url(f"{site.url}/**")


def test_groups_decide_at_every_sign_in(site, page, slurm):
    # As through a proxy that does not pass the host's name on.
    sent_to = httpx.get(f"{site.direct}/accounts/sso/", timeout=60).headers["Location"]
    assert httpx.URL(sent_to).params["redirect_uri"] == f"{site.url}/accounts/sso/callback/"

    page, elsewhere = (page.context.browser.new_page(ignore_https_errors=True) for _ in range(2))
    main = page.locator("main")
    enter(page, site, "u-1", "/accounts/?from=here", preferred_username="alice", groups=["students"])
    assert page.url == f"{site.url}/accounts/?from=here"
    expect(main).to_contain_text("Researcher")
    page.get_by_label("What it is for").fill("scripts")
    page.get_by_role("button", name="Make token").click()
    bearer = {"Authorization": f"Bearer {page.locator('.secret').inner_text()}"}

    def token_status():
        return httpx.get(f"{site.direct}/api/v1/jobs", headers=bearer).status_code

    def leads():
        return httpx.get(f"{site.direct}/api/v1/projects/vision", headers=root, timeout=60).json()["leads"]

    root = {"Authorization": f"Bearer {site.run('token', 'add', 'root').stdout.strip()}"}
    project = {"name": "vision", "lead_groups": ["hpc-ops"]}
    assert httpx.post(f"{site.direct}/api/v1/projects", json=project, headers=root, timeout=60).is_success
    assert leads() == []

    (site.folder / "idp" / "state" / "method").write_text("client_secret_post")  # until now, it took only HTTP Basic
    enter(elsewhere, site, "u-1", preferred_username="renamed", groups=["students", "hpc-ops"])
    page.goto(f"{site.url}/accounts/")
    expect(main).to_contain_text("Operator")
    expect(page.get_by_role("heading", level=1)).to_have_text("alice")
    assert token_status() == 200
    assert leads() == ["alice"]

    enter(elsewhere, site, "u-1", preferred_username="alice", groups=["alumni"])
    expect(elsewhere.get_by_role("alert")).to_contain_text("None of your groups has access")
    page.reload()
    expect(page.get_by_role("heading", level=1)).to_have_text("Sign in")
    assert token_status() == 401
    assert leads() == []

    site.apply(hpc=slurm.settings())
    accounts = f"{site.direct}/api/v1/accounts"
    with httpx.Client(headers=root, timeout=60) as admin:
        people = {"csv": "username,email,gpudeck_account\nds17,dana@example.org,dana", "invite": True}
        preview = admin.post(f"{accounts}/import/preview", json=people).json()
        admin.post(f"{accounts}/import", json=people | {"fingerprint": preview["fingerprint"]})
        assert [item["account"] for item in admin.get(f"{accounts}/invitations").json()["items"]] == ["dana"]
        enter(page, site, "u-3", preferred_username="dana", groups=["students"])
        expect(main).to_contain_text("ds17")
        assert admin.get(f"{accounts}/invitations").json()["items"] == []

    enter(page, site, "u-2", preferred_username="root", groups=["staff"])
    expect(page.get_by_role("alert")).to_contain_text("There is another account named root")
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("was used already")

    page.context.clear_cookies()
    begin(page, site, "/")
    page.get_by_role("link", name="Cancel").click()
    expect(page.get_by_role("alert")).to_contain_text("cancelled or denied")

    subprocess.run([SCRIPT, "down", site.folder / "idp"], check=True)
    begin(page, site, "/")
    expect(page.get_by_role("alert")).to_contain_text("Campus could not be reached")
    sign_in(page, site, "root", "/accounts/people/")
    expect(page.get_by_role("row", name="alice")).to_contain_text("No group")
    assert "Single sign-on failed: ConnectionError" in site.log("gpudeck-web")
    assert site.env["GPUDECK_OIDC_CLIENT_SECRET"] not in site.log("gpudeck-web")
