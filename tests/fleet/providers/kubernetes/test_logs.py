from fleet.polling.engine import online_adapter
from tests.fleet.providers.kubernetes.helpers import job
from tests.support import kube_objects as make
from tests.support.web import words


def test_logs_by_pod_and_container(kube, connect, browse, monkeypatch):
    kube.train_pod["spec"]["containers"].insert(0, make.container({}, "proxy"))
    kube.train_pod["status"]["containerStatuses"][0]["restartCount"] = 1
    provider = connect()

    def read(part="", max_bytes=4096):
        return online_adapter(provider, 5).read_log(job().as_report(), part, max_bytes)

    tail = read()
    assert (tail.text, tail.cut, tail.part) == ("epoch 1\nepoch 2\n", False, "train-a/main")
    assert tail.parts == ("train-a/main", "train-a/main (before its restart)", "train-a/proxy")
    assert read(tail.parts[1]).text == "the crash\n"
    assert (read(max_bytes=8).text, read(max_bytes=8).cut) == ("epoch 2\n", True)
    assert read("shell/main").part == "train-a/main"  # another job's pod is never read
    assert not any("shell/log" in request.path for request in kube.requests)
    assert "epoch 2" in words(browse("researcher", "alice").get(f"/jobs/{job().pk}/log/"))
    assert "train-a Running gpu01 1" in words(browse("viewer").get(f"/jobs/{job().pk}/"))
    monkeypatch.setattr("fleet.providers.kubernetes.logs.MAX_LINES", 1)
    assert (read().text, read().cut) == ("epoch 2\n", True)
    kube.train_pod["status"]["phase"] = "Pending"
    assert read().text == ""
