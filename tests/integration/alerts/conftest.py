from tests.dashboard.alerts.fixtures import mail, mail_server, to_alice  # noqa: F401
