import pytest

from dashboard.templatetags.display import model_name
from dashboard.wall.models import Display
from tests.support.fake_slurm import job, node
from tests.support.web import words


@pytest.mark.parametrize(
    ("given", "shown"),
    [("NVIDIA-H200", "H200"), ("a100", "A100"), ("NVIDIA GeForce RTX 4090", "RTX 4090"), ("NVIDIA", "NVIDIA")],
)
def test_the_brand_is_left_out(given, shown):
    assert model_name(given) == shown


def test_models_that_would_read_alike_stay_apart(slurm, provider, poll, browse, client):
    models = ("t4", "tesla_t4", "nvidia_h200")
    slurm.nodes = [node(f"n{place}", gres=f"gpu:{model}:2", used="") for place, model in enumerate(models)]
    poll("nodes")
    overview, wall = words(browse("viewer").get("/")), words(client.get(Display.add("Lobby"))).split()
    for name in ("t4", "tesla_t4", "H200"):
        assert f" {name} gpu 2 2 2 " in overview
        assert wall.count(name) == 2  # in the list and in the grid


def test_rows_escape_what_a_provider_says(provider, browse, slurm, poll):
    markup = '<b x="y">'
    slurm.jobs.append(job(2, name=markup, user_name=markup, account=markup))
    slurm.nodes.append(node("gpu03", "DOWN", reason=markup, partitions=[markup]))
    poll()
    for path in ("/jobs/", "/nodes/"):
        page = browse("operator").get(path).text
        assert "&lt;b x=" in page and "<b x=" not in page
