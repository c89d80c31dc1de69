from datetime import timedelta
from types import SimpleNamespace

import pytest
from allauth.core.exceptions import ImmediateHttpResponse
from django.core.exceptions import ImproperlyConfigured
from django.utils import timezone

from dashboard.accounts.models import ApiToken, User
from dashboard.accounts.sso import Adapter, NotAdmitted, admit
from dashboard.alerts.notifications import Audience
from dashboard.runtime.environment import oidc
from fleet.models import AuditEntry

BASE = {"ISSUER": "https://id.invalid/", "CLIENT_ID": "deck", "CLIENT_SECRET": "s3cret", "RESEARCHER_GROUPS": "lab"}
ALICE = {"sub": "1", "preferred_username": "alice", "groups": ["lab"]}


@pytest.fixture
def sso(monkeypatch, db):
    def configure(**options):
        for name, value in (BASE | options).items():
            monkeypatch.setenv(f"GPUDECK_OIDC_{name}", value)
        return oidc()

    return configure


@pytest.mark.parametrize(
    ("name", "value"),
    [("ISSUER", ""), ("ISSUER", "http://id.invalid"), ("CLIENT_SECRET", ""), ("RESEARCHER_GROUPS", " , ")],
)
def test_a_wrong_setting_is_named(sso, name, value):
    with pytest.raises(ImproperlyConfigured, match=f"^GPUDECK_OIDC_{name}: "):
        sso(**{name: value})


@pytest.mark.parametrize(
    ("options", "claims", "role"),
    [
        ({"ADMIN_GROUPS": "a, GPU Admins"}, {"groups": ["lab", "GPU Admins"]}, "admin"),
        ({"ADMIN_GROUPS": "cn=ops,dc=uni"}, {"groups": ["lab", "dc=uni"]}, "researcher"),
        ({"ADMIN_GROUPS": "cn=a,dc=uni; cn=ops,dc=uni"}, {"groups": "cn=ops,dc=uni"}, "admin"),
        ({"VIEWER_GROUPS": "*"}, {"groups": None}, "viewer"),
        ({"GROUPS_CLAIM": "realm_access.roles"}, {"realm_access": {"roles": [7, "lab"]}}, "researcher"),
        ({"GROUPS_CLAIM": "https://uni.invalid/roles"}, {"https://uni.invalid/roles": {"lab": {}}}, "researcher"),
    ],
)
def test_groups_as_providers_send_them(sso, options, claims, role):
    person = admit(sso(**options), ALICE | claims)
    assert (person.role, person.is_superuser, person.has_usable_password()) == (role, role == "admin", False)


@pytest.mark.parametrize(
    ("claims", "why"),
    [
        ({"groups": ["*", "Lab"]}, "None of your groups"),
        ({"groups": None}, "named no groups"),
        ({"preferred_username": None}, "gave no user name"),
        ({"preferred_username": "a b"}, "cannot be a user name"),
        ({"preferred_username": "\N{FULLWIDTH LATIN SMALL LETTER B}ob"}, "cannot be a user name"),
        ({"preferred_username": "Root"}, "another account named Root"),
    ],
)
def test_a_refusal_says_why_and_adds_nobody(sso, person, claims, why):
    person("admin", "root")
    with pytest.raises(NotAdmitted, match=why):
        admit(sso(), ALICE | claims)
    assert list(User.objects.values_list("username", "role", "uses_sso")) == [("root", "admin", False)]


def test_an_account_goes_to_one_identity_and_only_with_an_admins_consent(sso, person, browse):
    local, admin = person("viewer", "alice"), browse("admin")
    assert admin.get("/accounts/sso/").status_code == 404
    local.uses_sso = True
    local.save()
    assert admit(sso(), ALICE) == local
    for options, claims in [({}, {"sub": "2"}), ({"ISSUER": "https://other.invalid"}, {})]:
        with pytest.raises(NotAdmitted, match="another account"):
            admit(sso(**options), ALICE | claims)
    admin.post(f"/accounts/people/{local.pk}/", {"role": "viewer", "uses_sso": "on", "forget_sso": "on"})
    assert admit(sso(), ALICE | {"sub": "2"}) == local


def test_tokens_do_not_work_while_no_group_gives_a_role(sso):
    token = ApiToken.issue(admit(sso(), ALICE))
    with pytest.raises(NotAdmitted):
        admit(sso(), ALICE | {"groups": []})
    assert ApiToken.holder(token) is None
    assert admit(sso(), ALICE) == ApiToken.holder(token)


def test_an_operator_who_lost_their_groups_gets_no_more_messages_about_other_peoples_jobs(sso):
    operator = admit(sso(OPERATOR_GROUPS="lab"), ALICE)
    assert Audience().recipients("requests") == [operator]
    with pytest.raises(NotAdmitted):
        admit(sso(), ALICE | {"groups": []})
    assert Audience().recipients("requests") == []


def test_using_a_session_does_not_prolong_it(sso, settings, rf, client):
    settings.OIDC, request = sso(SESSION_HOURS="2"), rf.get("/")
    request.session = client.session
    answer = SimpleNamespace(account=SimpleNamespace(extra_data={"id_token": ALICE}), state={})
    with pytest.raises(ImmediateHttpResponse):
        Adapter().pre_social_login(request, answer)
    an_hour_on = timezone.now() + timedelta(hours=1)
    assert 3000 < request.session.get_expiry_age(modification=an_hour_on) <= 3600


def test_groups_do_not_let_a_deactivated_person_in(sso):
    User.objects.filter(pk=admit(sso(), ALICE).pk).update(is_active=False)
    with pytest.raises(NotAdmitted, match="deactivated"):
        admit(sso(), ALICE)


def test_an_unverified_address_is_neither_stored_nor_a_name(sso):
    claims = ALICE | {"email": "alice@uni.invalid", "email_verified": False}
    assert admit(sso(), claims).email == ""
    assert admit(sso(), claims | {"email_verified": True}).email == "alice@uni.invalid"
    with pytest.raises(NotAdmitted, match="Verify"):
        admit(sso(USERNAME_CLAIM="email"), claims | {"sub": "2"})


def test_what_a_sign_in_changes_is_in_the_audit_log(sso):
    for groups in (["lab"], ["lab"], ["ops"]):
        admit(sso(OPERATOR_GROUPS="ops", NAME="Campus"), ALICE | {"groups": groups})
    added, changed = AuditEntry.objects.order_by("pk")
    assert (added.verb, changed.actor, changed.source) == ("add", "Campus", "sso")
    assert changed.changes == [["role", "researcher", "operator"]]
