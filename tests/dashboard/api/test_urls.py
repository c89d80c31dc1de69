"""The API's OpenAPI document and its page."""

import re
from pathlib import Path

from dashboard.api.urls import api


def test_released_operations_and_schemas_keep_their_names():
    """Generated clients name their methods and classes after them."""
    document = api.get_openapi_schema()
    paths = document["paths"]
    found = {f"{method.upper()} {path} {it['operationId']}" for path in paths for method, it in paths[path].items()}
    found |= {f"schema {name}" for name in document["components"]["schemas"]}
    assert set(Path(__file__).with_name("released_names.txt").read_text().splitlines()) - found == set()


def test_the_api_browser_loads_nothing_from_elsewhere(browse):
    addresses = re.findall(r'(?:src|href)="([^"]+)"', browse("viewer").get("/api/v1/docs").text)
    assert any("swagger" in address for address in addresses) and all(re.match("#|/(?!/)", item) for item in addresses)
