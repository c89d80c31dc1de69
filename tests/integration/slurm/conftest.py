import pytest

from tests.support.sshd import loopback_sshd


@pytest.fixture
def ssh(lab, tmp_path):
    """Settings that reach the lab through an sshd of our own on loopback."""
    with loopback_sshd(tmp_path) as options:
        yield lab.commands | {"ssh": "root@127.0.0.1", "ssh_options": options}
