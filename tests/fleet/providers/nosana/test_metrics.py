import time

from fleet.polling.engine import online_adapter


def test_cpu_and_memory(nosana, poll):
    def stat(name, ago, cpu, used):
        memory = {"memory_usage": used, "memory_limit": 16}
        return {"opId": name, "timestamp": (time.time() - ago) * 1000, "cpu": {"cpu_percent": cpu}, "memory": memory}

    nosana.post("away", "whisper", started=60)
    poll("jobs")
    samples = [stat("a", 2, 30, 1000), stat("a", 20, 99, 9), stat("b", 3, 15, 24), stat("over", 90, 50, 500)]
    nosana.stats = {"running": (200, samples), "away": (502, {"message": "Node unreachable"})}
    metrics = online_adapter(nosana.provider, 5).fetch("metrics")
    [host] = [reading.host for reading in metrics.readings]
    assert (host.cpu_pct, host.mem_total_mib, host.mem_available_mib) == (45, 16384, 15360)
    assert "Node unreachable" in metrics.notices[0]
