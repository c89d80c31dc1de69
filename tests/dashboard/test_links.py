import pytest
from django.test.utils import override_script_prefix
from django.urls import reverse

from dashboard.links import link

LINKED = {"job": [7], "job_act": ["extend"], "node": [7]} | {
    name: [] for name in ("overview", "alerts", "extension_requests", "nodes", "providers", "quotas", "sso", "account")
}


@pytest.mark.parametrize("prefix", ["", "/gpudeck", "/jobs"])
def test_a_link_is_the_pages_own_path_without_the_prefix(prefix):
    with override_script_prefix(prefix):
        for name, args in LINKED.items():
            assert prefix + link(name, *args) == reverse(name, args=args)
        assert link("job", 7) == "/jobs/7/"
        assert link("quotas", provider="hpc", q="a&b c") == "/quotas/?provider=hpc&q=a%26b+c"
