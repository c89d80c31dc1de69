import runpy
import ssl
import subprocess
from contextlib import closing

import pytest
from aiosmtpd.smtp import AuthResult

from dashboard.alerts.models import Delivery
from dashboard.alerts.notifications import send_due
from tests.support.mail import MailServer
from tests.support.tools import ROOT, program

UNTRUSTED = "No TLS connection to the mail server could be made (CERTIFICATE_VERIFY_FAILED)."


@pytest.fixture(scope="module")
def guarded_mail(tmp_path_factory):
    """It takes mail only after STARTTLS and the password."""
    key, certificate = (tmp_path_factory.mktemp("mail") / name for name in ("key.pem", "certificate.pem"))
    request = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=lab", "-keyout", key, "-out", certificate]
    subprocess.run([program("openssl"), *request, "-addext", "subjectAltName=IP:127.0.0.1"], check=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)

    def check(server, session, envelope, mechanism, login):
        return AuthResult(success=tuple(login) == (b"deck", b"p@ss/word"), handled=False)

    options = {"tls_context": context, "require_starttls": True, "auth_required": True, "authenticator": check}
    with closing(MailServer(**options)) as server:
        server.certificate = certificate
        yield server


@pytest.mark.filterwarnings("ignore:Session.login_data is deprecated")
@pytest.mark.parametrize(
    ("password", "server", "error"),
    [
        ("p%40ss%2Fword", "trusted", ""),
        ("wrong", "trusted", "The mail server refused the user name or password (535)."),
        (
            "p%C3%A4ss",
            "trusted",
            "The user name and password for the mail server must be ASCII. An admin can change them.",
        ),
        ("p%40ss%2Fword", "untrusted", UNTRUSTED),
        ("p%40ss%2Fword", "plain", "The mail server does not offer the TLS or sign-in that gpudeck is set up for."),
    ],
)
def test_starttls_with_a_password(mail, guarded_mail, to_alice, settings, monkeypatch, password, server, error):
    target = mail if server == "plain" else guarded_mail
    target.messages = []
    if server == "trusted":
        monkeypatch.setenv("SSL_CERT_FILE", str(guarded_mail.certificate))
    monkeypatch.setenv("GPUDECK_EMAIL_URL", f"smtp+tls://deck:{password}@127.0.0.1:{target.port}")
    for name, value in runpy.run_path(ROOT / "dashboard" / "settings.py").items():
        if name.startswith("EMAIL_"):
            setattr(settings, name, value)
    to_alice()
    send_due()
    assert (Delivery.objects.get().error, target.subjects("alice")) == (error, [] if error else ["Hello"])
