import time

import jwt
import pytest

from fleet.providers.registry import kinds
from fleet.providers.settings import jwt_expiry
from tests.support.web import words

HOUR, DAY = 3600, 86_400
OF_A_POD = {"kubernetes.io": {"namespace": "gpudeck", "pod": {"name": "gpudeck-0"}}}
FROM_KUBECTL = {"kubernetes.io": {"namespace": "gpudeck"}}
WITH_A_TOKEN = [kind for kind, adapter in kinds().items() if "token" in {item.name for item in adapter.settings}]


@pytest.fixture
def token_file(tmp_path):
    def write(age, life, claims=FROM_KUBECTL):
        issued = int(time.time()) - age
        (tmp_path / "token").write_text(jwt.encode({"iat": issued, "exp": issued + life, **claims}, "k" * 32))
        return {"file": str(tmp_path / "token")}, issued + life

    return write


@pytest.mark.parametrize("kind", WITH_A_TOKEN)
def test_every_kind_knows_when_its_token_file_expires(kind, token_file, slurm):
    source, expires = token_file(0, DAY)
    config = kinds()[kind].with_defaults({"url": slurm.url, "token": source})
    assert kinds()[kind](config, {}, None).token_expiry().timestamp() == expires


@pytest.mark.parametrize(
    ("age", "life", "renewed"),
    [
        (0, HOUR, True),
        (49 * 60, HOUR, True),  # due, and the kubelet has yet to look
        (52 * 60, HOUR, False),
        (2 * HOUR, HOUR, False),
        (23 * HOUR, 365 * DAY, True),
        (25 * HOUR, 365 * DAY, False),
    ],
)
def test_a_pods_token_expires_only_once_the_kubelet_has_failed_to_renew_it(token_file, age, life, renewed):
    source, expires = token_file(age, life, OF_A_POD)
    found = jwt_expiry(source)
    assert (found and found.timestamp()) == (None if renewed else expires)


def test_nothing_renews_a_pods_token_that_was_pasted(token_file, tmp_path):
    _, expires = token_file(0, HOUR, OF_A_POD)
    assert jwt_expiry((tmp_path / "token").read_text()).timestamp() == expires


@pytest.mark.parametrize("claims", [None, {}, {"exp": "soon"}, {"exp": 1e30}, {"exp": None, **OF_A_POD}])
def test_a_token_that_names_no_date_has_none(claims):
    assert jwt_expiry("opaque" if claims is None else jwt.encode(claims, "k" * 32)) is None


def test_operators_are_warned_until_the_file_is_replaced(add_provider, poll, browse, token_file, slurm):
    """The warning needs no poll to succeed."""
    add_provider({"url": slurm.url, "token": token_file(0, DAY)[0]}, "k8s", "kubernetes")
    poll("jobs")
    assert "The token of k8s expires" in words(browse("operator").get("/"))
    token_file(0, 90 * DAY)
    poll("jobs")
    assert "The token of k8s" not in words(browse("operator").get("/"))
