import os

import pytest

from tests.support.fake_nvidia_smi import install


@pytest.fixture
def smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return lambda xml, **how: install(tmp_path, xml, **how)
