"""Whether a job ends with its machine's reservation. On GCP it does; elsewhere it runs on."""

import math
from datetime import timedelta

from fleet.providers.errors import ProviderError
from fleet.providers.json_api import suppress_absent
from fleet.providers.lightning import wire
from fleet.providers.lightning.api import Lightning, Project
from fleet.providers.lightning.clusters import clusters_of
from fleet.providers.lightning.jobs import RESERVED_FOR, project_of
from fleet.providers.reports import ENDED_STATES, JobReport, JobState

PUBLIC_GCP = "gcp-lightning-public-prod"  # Lightning's own cloud account, which a project's list may lack
_MEANINGS = {
    True: "the job is stopped when that ends",
    False: "not a time limit",
    None: "on GCP, the job is stopped when that ends",
}


class Reservations:
    """For one poll or action. A job's `ref` keeps the answer, so it is looked up once."""

    def __init__(self, api: Lightning) -> None:
        self.api = api
        self._answers: dict[tuple[Project, str, str], bool | None] = {}

    def limit(self, report: JobReport, before: JobReport | None) -> None:
        """Gives the report its time limit, and a deadline that counts from its `started_at`."""
        if not (reservation := report.ref.get("reservation")):
            return
        stops = before.ref.get("stops") if before else None
        if stops is None:
            stops = (
                False
                if reservation["spot"]
                else self._stops(project_of(report), reservation["cluster"], reservation["machine"])
            )
        report.ref["stops"] = stops
        report.details[RESERVED_FOR] += f" ({_MEANINGS[stops]})"
        if stops:
            report.time_limit = math.ceil(reservation["seconds"] / 60)
        if stops and report.started_at and report.state not in (*ENDED_STATES, JobState.QUEUED):
            report.deadline = report.started_at + timedelta(seconds=reservation["seconds"])

    def _stops(self, project: Project, cluster: str, machine: str) -> bool | None:
        key = project, cluster, machine
        if key not in self._answers:
            try:
                self._answers[key] = self._is_gcp(project, cluster) and self._can_be_reserved(project, machine)
            except ProviderError:  # the job is still worth showing
                self._answers[key] = None
        return self._answers[key]

    def _is_gcp(self, project: Project, cluster: str) -> bool | None:
        if cluster == PUBLIC_GCP:
            return True
        found = next((each for each in clusters_of(self.api, project).items if each.id == cluster), None)
        return found.spec.google_cloud_v1 is not None if found and found.spec else None

    def _can_be_reserved(self, project: Project, machine: str) -> bool:
        """Lightning ignores the duration for a machine that its catalogue puts outside GCP's workload scheduler."""
        with suppress_absent():
            query = {"cloudProvider": "GCP", "projectId": project.id}
            for each in self.api.get("/v1/core/accelerators", wire.Accelerators, query).accelerator or ():
                if machine in (each.slug, each.slug_multi_cloud, each.instance_id, each.secondary_instance_id):
                    return bool(each.dws_supported or each.dws_only)
        return True
