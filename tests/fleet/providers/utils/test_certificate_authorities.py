from contextlib import closing

import pytest

from fleet import config
from tests.support.authority import OldAuthority, be_as_strict_as_python_3_13
from tests.support.loopback import LoopbackServer, send

PAGE = b'DCGM_FI_DEV_GPU_UTIL{gpu="0",UUID="GPU-1",Hostname="gpu01"} 7\n'


@pytest.mark.parametrize("setting", ["ca_file", "ca_certificate"])
@pytest.mark.parametrize("kind", ["kubernetes", "exporter"])  # the exporter has a client of its own
def test_an_authority_without_key_identifiers_is_trusted_for_the_names_it_issued(kind, setting, tmp_path, monkeypatch):
    be_as_strict_as_python_3_13(monkeypatch)
    authority, requests = OldAuthority(tmp_path), []
    trusted = {setting: str(authority.ca_file) if setting == "ca_file" else authority.ca_file.read_text()}

    def findings(url, **more):
        address = {"targets": [url]} if kind == "exporter" else {"url": url}
        adapter = config.adapter_for(kind)
        values = config.validate("lab", adapter, {"token": "abc", **address, **more}, tmp_path, {})
        return " ".join(finding.text for finding in config.test_connection(adapter, values))

    def respond(handler):
        requests.append(handler.path)
        send(handler, 200, PAGE)

    with closing(LoopbackServer(respond, authority.server_context())) as server:
        assert "is not trusted" in findings(server.url)
        assert "mismatch" in findings(server.url.replace("127.0.0.1", "localhost"), **trusted)
        assert requests == []
        assert "is not trusted" not in findings(server.url, **trusted)
        assert requests
