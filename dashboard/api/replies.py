"""Replies of a thousand items, for which ninja's own schema and renderer take several times as long."""

from typing import Any

import msgspec
from django.http import HttpRequest
from ninja.renderers import JSONRenderer
from pydantic import BaseModel


class Out(BaseModel, from_attributes=True):
    """Like ninja's Schema, without its reading of each field through Python."""


class Renderer(JSONRenderer):
    def render(self, request: HttpRequest, data: Any, *, response_status: int) -> Any:
        try:
            return msgspec.json.encode(data)
        except (TypeError, UnicodeEncodeError):  # a type of Django's own, or an error that quotes half a surrogate pair
            return super().render(request, data, response_status=response_status)
