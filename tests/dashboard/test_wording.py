"""Names of settings and HTTP codes are for admins. Everyone else reads what they can do."""

import ast
import re
from contextlib import closing
from importlib import import_module

import pytest
from django.apps import apps

from fleet.models import Action
from fleet.providers.errors import WORDS, Cause, Message, ProviderError
from fleet.providers.registry import kinds
from jobs.logs import cached_tails
from jobs.models import Job
from tests.fleet.providers.stand_ins import STAND_INS
from tests.support.scripted import batch
from tests.support.tools import ROOT
from tests.support.web import dialog, words

# Those that are not also everyday words.
SETTINGS = {item.name for kind in kinds().values() for item in kind.all_settings() if "_" in item.name}
FOR_ADMINS = re.compile(rf"HTTP (\d|\{{)|\b({'|'.join(SETTINGS)})\b|\b(GPUDECK|MSWARM)_[A-Z]|\bsetting [a-z]+\.")

ADMINS_CALLS = {"Setting", "Finding"}
ADMINS_PLACES = {
    *("settings_problems", "USE_COMMANDS", "_KNOWN_ERRORS", "_PROBLEMS"),  # a form's errors, and details
    *("act", "submit", "read_answer"),  # a provider's answer
}
READERS_CAUSES = {"REFUSED", "NOT_FOUND", "NOT_OFFERED"}


def texts_for_everyone(node):
    """The sentences in an adapter's source, less those that are written in a place for admins."""
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.Expr(ast.Constant()):  # a docstring
            return
        case ast.FunctionDef(name) | ast.Assign([ast.Name(name)]) if name in ADMINS_PLACES:
            return
        case ast.FunctionDef(returns=ast.expr() as kind) if "Finding" in ast.unparse(kind):  # Test connection
            return
        case ast.Call(ast.Name(name)) if name in ADMINS_CALLS:
            return
        case ast.Call(ast.Name("Message"), [first, *_]):
            children = [first]
        case ast.Call(ast.Name("ProviderError"), [cause, *_], keywords):
            causes = {part.attr for part in ast.walk(cause) if isinstance(part, ast.Attribute)}
            if not causes & READERS_CAUSES or {"status", "words"} & {item.arg for item in keywords}:
                children = [item.value for item in keywords] + [arg for arg in node.args if isinstance(arg, ast.Call)]
        case ast.JoinedStr(parts):
            yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in parts)
            return
        case ast.Constant(str(text)) if " " in text:
            yield text
    for child in children:
        yield from texts_for_everyone(child)


def leaks(source):
    return [text for text in texts_for_everyone(ast.parse(source)) if " " in text and FOR_ADMINS.search(text)]


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ('Ability("Set submit_as.")', 1),
        ('Ability(Message("Use sbatch.", "Set submit_as."))', 0),
        ('Ability(Message("Set submit_as.", "Use sbatch."))', 1),
        ('ProviderError(Cause.REFUSED, f"It answered HTTP {code}.")', 1),
        ('ProviderError(Cause.SERVER, f"It answered HTTP {code}.")', 0),
        ('ProviderError(Cause.SERVER, "It failed.", words="It answered HTTP 500.")', 1),
    ],
)
def test_the_search_for_leaks(source, found):
    assert len(leaks(source)) == found


def test_no_adapter_that_acts_writes_a_setting_or_a_code_into_a_readers_words():
    """The others speak only through polls, of whose errors readers get just the cause."""
    acting = [name for name, kind in kinds().items() if kind.support.verbs]
    files = [path for name in acting for path in (ROOT / "fleet/providers" / name).rglob("*.py")]
    assert len(files) > 40
    assert [(path.name, text) for path in files for text in leaks(path.read_text())] == []


def test_every_cause_has_words():
    assert WORDS.keys() == set(Cause) and not FOR_ADMINS.search(" ".join(WORDS.values()))


@pytest.mark.parametrize("kind", STAND_INS)
def test_no_failure_of_a_provider_shows_a_code(kind, add_provider, poll, api_of, api, work):
    viewer, admin = api_of("viewer"), api_of("admin")
    with closing(STAND_INS[kind]()) as server:
        add_provider(server.settings(), "it", kind)
        poll("jobs")
        jobs = api.items("jobs")
        read = [why for job in jobs for why in job["blocked_actions"].values()]
        job, verb = next((job, verb) for job in jobs for verb in job["actions"])
        typed = {item["name"]: item["expected"] for item in job["action_params"].get(verb, ())}
        body = {"minutes": 1} if verb == "extend" else {"params": typed} if typed else {}
        for status in (400, 403, 404, 500):
            server.fault = lambda request, status=status: (status, {})
            cached_tails.clear()
            read.append(api.client.get(f"/api/v1/jobs/{job['id']}/log").text)
            action = work(api.post(f"jobs/{job['id']}/{verb}", body))
            read.append(viewer.get(f"actions/{action.pk}"))
        poll("jobs")
        read.append(viewer.items("providers"))
        assert not FOR_ADMINS.findall(str(read)), read
        assert "HTTP 500" in admin.get(f"actions/{action.pk}")["detail"]
        assert "HTTP 500" in admin.items("providers")[0]["error"]


def test_pages_keep_settings_and_codes_for_admins(provider, slurm, poll, api, work, browse):
    slurm.jobs[0].update(job_state=["COMPLETED"], requeue=False)
    work(api.ask_node("gpu02", "drain", {"reason": "fan"}))
    poll("jobs")
    slurm.overrides[".*"] = (502, b"Bad gateway")
    poll("nodes")
    pk = Job.objects.get().pk

    def read(client):
        pages = ("/", "/providers/", "/actions/", f"/jobs/{pk}/", f"/jobs/{pk}/log/")
        return " ".join([*(words(client.get(path)) for path in pages), words(dialog(client, "job", pk, "rerun"))])

    for client in (browse("researcher", "alice"), browse("operator")):
        text = read(client)
        assert not FOR_ADMINS.search(text)
        assert "Submit it again with sbatch" in text and "Read the job's output file" in text
    text = read(browse("admin"))
    assert all(detail in text for detail in ("read_logs_as", "submit_as", "HTTP 200", "HTTP 502"))


def test_a_plug_ins_error_is_for_admins_unless_it_has_words(script, poll, browse):
    script.jobs, script.log = [batch()], ProviderError(Cause.SERVER, "Set log_bucket.")
    poll("jobs")
    path, alice, admin = f"/jobs/{Job.objects.get().pk}/log/", browse("researcher", "alice"), browse("admin")
    assert "log_bucket" in words(admin.get(path)) and "log_bucket" not in words(alice.get(path))
    cached_tails.clear()
    script.log = ProviderError(Cause.SERVER, Message("Use the console.", "Set log_bucket."))
    assert "Use the console. Set log_bucket." in words(admin.get(path))
    assert words(alice.get(path)).count("Use the console.") == 1 and "log_bucket" not in words(alice.get(path))


@pytest.mark.both_databases
def test_the_upgrade_moves_codes_out_of_stored_outcomes_and_names_drains(provider, api, work):
    step = import_module("fleet.migrations.0012_fill_details_and_drains")
    work(api.ask_node("gpu02", "drain", {"reason": "fan"}))
    old = "Hydra failed (HTTP 500): busy. The server answered HTTP 502. Nothing was sent."
    Action.objects.update(message=old)
    provider.nodes.update(drained_by="", drain_reason="")
    step.move_details(apps, None)
    step.name_drains(apps, None)
    now = "Hydra failed: busy. Nothing was sent. An admin can see more."
    assert Action.objects.values_list("message", "detail").get() == (now, old)
    assert (api.node("gpu02")["reason_by"], api.node("gpu01")["reason_by"]) == ("operator", None)
