from fleet.models import Node
from jobs.models import Job
from tests.support.web import dialog, press, words


def job(native_id):
    return Job.objects.filter(native_id=native_id).latest("pk").pk


def test_the_pages_show_what_is_reported(cloud, connect, poll, browse):
    cloud.add_server("speech-gpu", "speech", "gpu")
    cloud.step("speech-gpu", 45, "Pulling image")
    connect()
    client = browse("admin")
    expected = {
        "/servers/": ("vision-gpu", "speech-gpu", "Pulling image", "45", "Start a server"),
        "/jobs/": ("j-running", "Position 2 in its queue"),
        f"/jobs/{job('j-running')}/": ("general-medium", "Can be evicted", "DHBW Cloud cannot extend a job"),
        f"/jobs/{job('j-running')}/log/": ("epoch 2: loss 0.7",),
        f"/jobs/{job('speech-gpu')}/": ("Server requested", "Pulling image"),
        "/nodes/": ("gpu-01", "studio (C02A)"),
        f"/nodes/{Node.objects.get(name='gpu-01').pk}/": ("Suggested tier", "Take out"),
        "/quotas/": ("GPU-hours on general-medium", "131.5", "Storage", "41.5", "GPU-hours used in vision"),
        "/providers/": ("GPU pools", "General · medium", "Occupancy", "50%"),
    }
    shown = {path: words(client.get(path)) for path in expected}
    assert [(path, text) for path in expected for text in expected[path] if text not in shown[path]] == []
    assert "PLANTED-" not in "".join(shown.values())


def test_every_action_works_through_its_dialog(cloud, connect, browse):
    cloud.add_server("speech-gpu", "speech", "gpu", ready=True)
    provider, client = connect(), browse("operator")
    nodes = dict(Node.objects.values_list("name", "pk"))
    assert "up to 4 GPU-hours of the budget of vision" in words(dialog(client, "job", job("j-failed"), "rerun"))
    presses = (
        ("provider", provider.pk, "start_server", {"param_option": "vision/cpu"}),
        ("job", job("speech-gpu"), "rerun", {"param_gpu_class": "general-large"}),
        ("job", job("vision-gpu"), "stop", {}),
        ("job", job("j-running"), "stop", {}),
        ("job", job("j-failed"), "rerun", {}),
        ("node", nodes["gpu-01"], "drain", {"reason": "fan"}),
        ("node", nodes["gpu-01"], "resume", {}),
        ("node", nodes["gpu-02"], "resume", {"param_assignment": "lab/large"}),
        ("node", nodes["studio (C02A)"], "drain", {"reason": "fan"}),
        ("node", nodes["studio (C02A)"], "resume", {}),
    )
    before = dict(cloud.nodes["gpu-01"]["assignment"])
    for target, pk, verb, typed in presses:
        action = press(client, target, pk, verb, **typed)
        assert (action.verb, action.target_id, action.state) == (verb, pk, "confirmed"), action.message
    assert set(cloud.servers) == {"vision-cpu", "speech-gpu"}
    assert cloud.nodes["gpu-01"]["assignment"] == before
    assert len(cloud.writes) == len(presses) + 1  # a server's rerun is two calls


def test_under_privacy_only_the_tokens_owner_sees_their_name_and_projects(uni, person, browse, api_of, settings):
    def shown(name):
        pages = ("/", "/servers/", "/quotas/", "/providers/", f"/servers/act/start_server/?id={uni.pk}")
        seen = [browse("researcher", name).get(page).text for page in pages]
        seen += [str(api_of("researcher", name).get(route)) for route in ("providers", "quotas", "nodes", "jobs")]
        return [word for word in (uni.facts["owner"], "vision/") if word in "".join(seen)]

    settings.PRIVATE_JOBS = True
    uni.identities.create(user=person("researcher", "owner"), username=uni.facts["owner"])
    assert (len(shown("owner")), shown("outsider")) == (2, [])
