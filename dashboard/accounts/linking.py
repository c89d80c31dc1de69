"""Linking one provider's name to an account: the names to offer, what is doubtful about one, and what a link brings."""

import difflib
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from django.db import transaction
from django.utils import timezone

from dashboard.accounts.models import User
from fleet.models import ChangeCounter, Identity, Provider
from fleet.projects import project_tree
from fleet.providers.reports import JobKind
from fleet.providers.utils.text import counted, gpu_hours
from jobs.models import Job
from jobs.usage.lines import Line
from jobs.usage.models import SeenName
from jobs.usage.people import Name, everyone
from jobs.usage.periods import EARLIEST
from jobs.usage.reports import NotReady, spending

MAX_NAME = 255
MOST_OFFERED, MOST_NEAR = 5000, 3
NEAR_ENOUGH = 0.8  # as difflib measures likeness


def owners_at(provider: Provider) -> set[str]:
    """The ledger has a hub's server only under the job that it runs as."""
    in_ledger = SeenName.objects.filter(kind="owner", provider=provider).values_list("name", flat=True)
    of_servers = Job.objects.filter(kind=JobKind.SERVER, provider=provider).values_list("owner", flat=True)
    return {*in_ledger, *of_servers.distinct()} - {""}


def seen_at(provider: Provider) -> set[str]:
    """The owners of its jobs, and the members of its projects."""
    sources = (item for project in project_tree().projects for item in project.sources)
    listed = (name for item in sources if item.provider_id == provider.pk for name in item.members + item.coordinators)
    return owners_at(provider) | set(listed) - {""}


def unclaimed(providers: Iterable[Provider]) -> dict[Provider, list[str]]:
    """The names that were seen and belong to no account."""
    people = everyone()
    return {it: sorted(name for name in seen_at(it) if not people.account_of(it.pk, name)) for it in providers}


def offered_names() -> list[tuple[str, str]]:
    """For a field's suggestions: the unclaimed names, each after its provider's."""
    found = unclaimed(Provider.objects.filter(archived_at=None).defer("facts"))
    return [(provider.name, name) for provider, names in found.items() for name in names][:MOST_OFFERED]


def folded(name: str) -> str:
    """Equal for names that read alike."""
    return unicodedata.normalize("NFKC", name).casefold()


def lifetime_usage(names: Collection[Name]) -> dict[Name, Line] | None:
    """None while the ledger is being added up again."""
    try:
        found = spending(EARLIEST, timezone.localdate(), owners={name for _, name in names})
    except NotReady:
        return None
    return {name: found[name] for name in names if name in found}


@dataclass(frozen=True)
class Prospect:
    """What is known of a name, before or after it is linked."""

    provider: Provider
    name: str
    seen: bool
    near: list[str]  # for one that was not seen: the provider's names that it may stand for

    @classmethod
    def of(cls, provider: Provider, name: str) -> "Prospect":
        if name in (seen := seen_at(provider)):
            return cls(provider, name, True, [])
        near = [other for other in sorted(seen) if folded(other) == folded(name)]
        return cls(provider, name, False, near or difflib.get_close_matches(name, seen, MOST_NEAR, NEAR_ENOUGH))

    @property
    def misspelt(self) -> bool:
        """The provider has this name in another case."""
        return any(folded(other) == folded(self.name) for other in self.near)

    @property
    def doubt(self) -> str:
        if self.seen:
            return ""
        meant = " or ".join(f"“{other}”" for other in self.near)
        return f"{self.provider} has shown no job or member named “{self.name}”." + (
            meant and f" Did you mean {meant}?"
        )

    @property
    def coordinates(self) -> list[str]:
        return sorted(project_tree().coordinated_by(self.provider.pk, [self.name]))

    @cached_property
    def usage(self) -> Line | None:
        return (lifetime_usage([(self.provider.pk, self.name)]) or {}).get((self.provider.pk, self.name))

    def outcome(self, person: User) -> str:
        where = f"{self.name} on {self.provider}"
        if not self.seen:
            return f"{person} now owns any jobs of {where}, but there are none yet. {self.doubt}"
        line = self.usage
        brings = f": {counted(line.jobs, 'job')} and {gpu_hours(line.gpu_hours or 0)} GPU-hours so far" if line else ""
        return f"{person} now owns the jobs of {where}{brings}. {lead_notice(self.coordinates)}".strip()


def lead_notice(projects: list[str]) -> str:
    if not projects:
        return ""
    names = ", ".join(projects[:3]) + (f" and {len(projects) - 3:,} more" if len(projects) > 3 else "")
    return f"As a coordinator, they lead {names}: they can see and act on everyone's jobs there."


def why_taken(provider: Provider, name: str) -> str:
    taken = Identity.objects.filter(provider=provider, username=name).first()
    return f"{taken} is linked to {taken.user} already." if taken else ""


@transaction.atomic
def link(person: User, prospect: Prospect) -> str:
    """Takes the name from whoever has it. Returns a sentence that names them, if that was someone else."""
    provider, name = prospect.provider, prospect.name
    former = User.objects.filter(username=name).first() if provider.settings.get("same_usernames") else None
    if taken := Identity.objects.filter(provider=provider, username=name).select_related("user").first():
        former = taken.user
        if former != person:
            with former.audited("unlink"):
                taken.delete()
    with person.audited("link"):
        Identity.objects.get_or_create(provider=provider, username=name, user=person)
    ChangeCounter.bump("providers")
    return "" if former in (None, person) else f"{former} no longer owns them."
