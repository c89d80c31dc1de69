"""Who asks. Every refresh needs to know, and Django takes longer to build these two queries than to run them."""

from typing import Any

from django.contrib.auth.backends import ModelBackend
from django.contrib.sessions.backends import db
from django.contrib.sessions.models import Session
from django.utils import timezone

from dashboard.accounts.models import User


class SessionStore(db.SessionStore):
    def load(self) -> dict[str, Any]:
        if (key := self.session_key or "").isascii() and key.isalnum():
            query = f"SELECT * FROM {Session._meta.db_table} WHERE session_key = %s AND expire_date > %s"
            for session in Session.objects.raw(query, [key, timezone.now()]):
                return self.decode(session.session_data)
        self._session_key = None  # so that a key which we did not issue is never adopted
        return {}


class Backend(ModelBackend):
    def get_user(self, user_id: int) -> User | None:
        found = User.objects.raw(f"SELECT * FROM {User._meta.db_table} WHERE id = %s", [user_id])
        return next((user for user in found if self.user_can_authenticate(user)), None)
