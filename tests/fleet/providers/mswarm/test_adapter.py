import pytest

from fleet import config
from fleet.providers.mswarm.adapter import MswarmAdapter
from tests.standins.mswarm import NODE, error


@pytest.mark.parametrize(
    ("settings", "reply", "why"),
    [
        ({"node_id": "other"}, None, f"has the node_id '{NODE}'"),
        ({}, error(403, "owner_local_required", ""), "listens on loopback"),
        ({}, error(404, "feature_disabled", ""), "GENERIC_JOBS_ENABLED"),
        ({}, error(503, "missing_config", ""), "no signing secret"),
        ({}, (404, {"statusCode": 404}), "Check the address"),
    ],
)
def test_the_connection_test_names_the_cause(settings, reply, why, node):
    node.fault = lambda request: reply
    [finding] = config.test_connection(MswarmAdapter, node.settings(**settings))
    assert finding.level == "error" and why in finding.text
