from django.http import HttpRequest
from ninja.security import HttpBearer

from dashboard.accounts.models import ApiToken
from fleet.people import Actor


class ApiRequest(HttpRequest):
    auth: Actor


class TokenAuth(HttpBearer):
    to_report = False

    def authenticate(self, request: HttpRequest, token: str) -> Actor | None:
        user = ApiToken.holder(token.strip(), to_report=self.to_report)
        return user.as_actor() if user else None


class ReportTokenAuth(TokenAuth):
    """Also takes the tokens that can do nothing else."""

    to_report = True
