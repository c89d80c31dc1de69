from django.http import HttpRequest
from ninja.security import HttpBearer

from dashboard.accounts.models import ApiToken
from fleet.people import Actor


class ApiRequest(HttpRequest):
    auth: Actor


class TokenAuth(HttpBearer):
    def authenticate(self, request: HttpRequest, token: str) -> Actor | None:
        user = ApiToken.holder(token.strip())
        return user.as_actor() if user else None
