import pkgutil
from importlib import import_module
from importlib.metadata import EntryPoint
from pkgutil import resolve_name

import pytest

from dashboard.ops.doctor import run_checks
from fleet.providers import registry
from fleet.providers.base import Adapter
from tests.support.scripted import scripted_kind

REQUIRED_MODULES = {"adapter", "client", "schemas"}
OPTIONAL_MODULES = {
    "jobs",
    "nodes",
    "quotas",
    "projects",
    "associations",
    "actions",
    "logs",
    "metrics",
    "history",
    "identity",
    "reruns",
    "copies",
    "exclusions",
    "sbatch",
    "sizes",
    "simulated",
    "holds",
    "shortening",
    "reservations",
    "priorities",
    "racks",
    "access",
    "charges",
    "submission",
}

Valid = scripted_kind({})
Duplicate = type("Duplicate", (Valid,), {})
NamedSlurm = type("NamedSlurm", (Valid,), {"kind": "slurm"})
UpperCase = type("UpperCase", (Valid,), {"kind": "LOUD"})
Unfinished = type("Unfinished", (Adapter,), {"kind": "half"})


@pytest.mark.parametrize(
    ("target", "why"),
    [
        ("no_such_module:Adapter", "No module named 'no_such_module'"),
        (f"{__name__}:Missing", "AttributeError"),
        (f"{__name__}:pytest", "not a subclass of Adapter"),
        (f"{__name__}:Unfinished", "lacks feeds, fetch, settings, test_connection, title"),
        (f"{__name__}:UpperCase", "lower case"),
        (f"{__name__}:NamedSlurm", "the kind 'slurm' is taken"),
        (f"{__name__}:Duplicate", "the kind 'scripted' is taken"),
    ],
)
def test_a_plug_in_that_is_not_valid_is_left_out_and_reported(target, why, monkeypatch, caplog, db):
    points = [EntryPoint("odd", target, registry.GROUP), EntryPoint("good", f"{__name__}:Valid", registry.GROUP)]
    monkeypatch.setattr(registry, "entry_points", lambda group: points)
    found = registry._load.__wrapped__()
    monkeypatch.setattr(registry, "_load", lambda: found)
    assert list(registry.kinds().values()) == [*map(resolve_name, registry.BUILT_IN.values()), Valid]
    [check] = [check for check in run_checks() if check.subject == "plug-in"]
    assert check.level == "error" and "'odd'" in check.text and why in check.text and why in caplog.text


def test_each_built_in_kind_is_listed_under_its_own_name():
    assert [registry.kinds()[kind].kind for kind in registry.BUILT_IN] == list(registry.BUILT_IN)


@pytest.mark.parametrize("kind", registry.BUILT_IN)
def test_every_built_in_kind_has_the_same_file_names(kind):
    """A large subject may be a package of that name."""
    package, _, module = registry.kinds()[kind].__module__.rpartition(".")
    names = {found.name for found in pkgutil.iter_modules(import_module(package).__path__)}
    assert (package, module) == (f"fleet.providers.{kind.replace('-', '_')}", "adapter")
    assert REQUIRED_MODULES <= names <= REQUIRED_MODULES | OPTIONAL_MODULES
