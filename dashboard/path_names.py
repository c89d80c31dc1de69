"""`<name:...>` in a route: the name of a person or a project, which can be any text."""

import re

from django.urls.converters import PathConverter


class NameConverter(PathConverter):
    """Browsers resolve `.` and `..` between slashes, even when percent-encoded. So those get a tilde."""

    def to_url(self, value: str) -> str:
        return re.sub(r"(?<![^/])(~*\.\.?)(?![^/])", r"~\1", value)

    def to_python(self, value: str) -> str:
        return re.sub(r"(?<![^/])~(~*\.\.?)(?![^/])", r"\1", value)
