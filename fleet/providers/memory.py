from collections.abc import Collection

from fleet.providers.reports import JobReport


class Memory:
    """What is stored of the provider's jobs, so that an adapter need not ask twice. This one is empty.

    A recalled report has the ids, state, times and `ref`. It is for looking things up, not for reporting again.
    """

    def jobs(self, native_ids: Collection[str]) -> dict[str, JobReport]:
        """The newest job under each id."""
        return {}

    def live_jobs(self) -> list[JobReport]:
        return []

    def starting_jobs(self) -> list[JobReport]:
        """Those whose progress is watched, newest first."""
        return []
