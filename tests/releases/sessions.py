from django.core import signing


def as_release_0_1_0_stored(session):
    """A session's data as that release signed it, with its own authentication backend."""
    session = session | {"_auth_user_backend": "dashboard.accounts.sessions.Backend"}
    return signing.dumps(session, salt="django.contrib.sessions.SessionStore", compress=True)
