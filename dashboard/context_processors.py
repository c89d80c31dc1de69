"""Variables that every template gets."""

from django.conf import settings
from django.http import HttpRequest


def installation(request: HttpRequest) -> dict[str, bool]:
    return {"simulated": settings.DEMO}
