"""Test connection: whether the token is accepted, and which parts of the platform it reaches."""

from collections.abc import Callable

from fleet.providers.base import Finding
from fleet.providers.errors import ProviderError
from fleet.providers.hydra.api import ADMIN, KPANDA, HydraApi, kpanda_path
from fleet.providers.hydra.places import Installation, Place
from fleet.providers.json_api import ABSENT


def diagnose(hydra: Installation) -> list[Finding]:
    try:
        places = hydra.places
    except ProviderError as error:
        return [Finding("error", str(error))]
    clusters = [place for place in places if place.workspace is None]
    pairs = [place for place in places if place.workspace is not None]
    seen = {"workspaces": set(map(str, hydra.workspaces)), "clusters": {place.cluster for place in clusters}}
    counts = ", ".join(f"{what}: {len(names)}" for what, names in seen.items())
    findings = [Finding("ok", f"Hydra accepts the token ({counts}).")]
    for what, names in seen.items():
        if missing := sorted(hydra.chosen(what) - names):
            findings.append(Finding("error", f"The token does not see these {what}: {', '.join(missing)}."))
        elif not names:
            findings.append(Finding("warning", f"The token sees no {what}, so no jobs will show."))
    findings += [Finding("warning", f"Cluster {place.cluster} is not ready.") for place in clusters if not place.ready]
    probes: tuple[tuple[str, list[Place], Callable[[Place], str]], ...] = (
        ("Fine-tune jobs", pairs, lambda place: f"{place.prefix}/finetune/jobs"),
        ("Model servings", pairs, lambda place: f"{place.prefix}/model-serving"),
        ("The workspaces' storages", pairs, lambda place: f"{place.prefix}/filesstorages"),
        ("The platform's storages", clusters, lambda place: f"{ADMIN}/filesstorages"),
        ("Quotas", [Place()], lambda place: f"{ADMIN}/workspace-quotas"),
        ("Kpanda's nodes", clusters, lambda place: kpanda_path(place.cluster, "nodes")),
    )
    return findings + [_probe(hydra, what, where, path) for what, where, path in probes if where]


def _probe(hydra: Installation, what: str, places: list[Place], path_of: Callable[[Place], str]) -> Finding:
    def read(api: HydraApi, place: Place) -> None:
        path = path_of(place)
        api.page(path, 1, 1, cluster=None if path.startswith(KPANDA) else place.cluster or None)

    try:
        answered = len(hydra.ask(places, read))
    except ProviderError as error:
        if error.cause in ABSENT:
            return Finding("warning", f"{what} are not offered to this token. {error}")
        return Finding("error", f"{what} cannot be read. {error}")
    if answered < len(places):
        return Finding("warning", f"{what} can be read in only {answered} of {len(places)} places.")
    return Finding("ok", f"{what} can be read.")
