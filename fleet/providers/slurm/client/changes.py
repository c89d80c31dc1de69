"""What an action asks of Slurm, where that has several fields."""

from collections.abc import Callable

from msgspec import Struct

from fleet.providers.utils import hostlist


class ReservationChange(Struct, frozen=True, omit_defaults=True):
    """In slurmrestd's own names. Slurm keeps what is None as it is."""

    name: str
    start_time: int | None = None
    end_time: int | None = None
    node_list: list[str] | None = None
    users: list[str] | None = None
    accounts: list[str] | None = None
    flags: list[str] | None = None

    def options(self, write_time: Callable[[int], str] = "uts{}".format) -> list[str]:
        """For scontrol. It reads `uts` times alike in every time zone."""
        values = {
            "ReservationName": self.name,
            "StartTime": self.start_time and write_time(self.start_time),
            "EndTime": self.end_time and write_time(self.end_time),
            "Nodes": hostlist.compress(self.node_list or ()),
            "Users": ",".join(self.users or ()),
            "Accounts": ",".join(self.accounts or ()),
            "Flags": ",".join(self.flags or ()),
        }
        return [f"{key}={value}" for key, value in values.items() if value]
