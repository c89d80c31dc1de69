from collections.abc import Callable, Collection

from fleet.providers.reports import JobReport


class Sieve:
    """Spares a long listing the work of reading the records whose reports are already stored. This one spares none."""

    def __init__(self) -> None:
        self.unchanged: set[str] = set()  # for the listing

    def report(self, native_id: str, read: Callable[..., JobReport], *record: object) -> JobReport | None:
        """`read(*record)`, or None if that is stored. It must depend on nothing else, not even the time."""
        return read(*record)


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

    def sieve(self) -> Sieve:
        """For one listing. Ask for it once the provider has answered."""
        return Sieve()
