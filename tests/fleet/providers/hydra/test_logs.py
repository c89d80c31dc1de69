import pytest

from fleet.polling.engine import online_adapter
from fleet.providers.errors import ProviderError
from tests.fleet.providers.hydra.helpers import RUNNING_PULL


def read_log(provider, part="", max_bytes=100_000):
    return online_adapter(provider, 10).read_log(provider.jobs.get(native_id=RUNNING_PULL).as_report(), part, max_bytes)


def test_a_prepulls_log(hydra, connect):
    provider = connect("prepulls")
    tail = read_log(provider, "../unknown")
    assert tail.text == "fetching https://…@files.example.org/qwen.tar?…\nsending … as …\ncopied 12 files\n"
    assert (tail.cut, tail.part, tail.parts) == (False, "corpus-pod/loader", (tail.part, "corpus-pod/sidecar"))
    assert read_log(provider, "corpus-pod/sidecar").text == "idle\n"
    short = read_log(provider, max_bytes=6)
    assert (short.text, short.cut) == ("files\n", True)
    hydra.prepulls[1]["_log"] = []
    with pytest.raises(ProviderError, match="has no pod"):
        read_log(provider)


@pytest.mark.parametrize("newest_first", [False, True])
def test_the_end_of_a_long_log_in_either_order(hydra, connect, newest_first):
    hydra.newest_line_first, hydra.prepulls[1]["_log"] = newest_first, [f"{n}\n" for n in range(1001)]
    tail = read_log(connect("prepulls"))
    assert tail.cut
    assert tail.text.split()[-100:] == [str(n) for n in range(901, 1001)]
