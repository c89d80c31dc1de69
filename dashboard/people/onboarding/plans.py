"""What a roster would change, row by row. Making a plan writes nothing.

A plan only adds: accounts, links, invitations, and an address where there was none.
"""

import hashlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from django.conf import settings
from django.core.exceptions import ValidationError

from dashboard.accounts.linking import MAX_NAME, folded, lead_notice, seen_at
from dashboard.accounts.models import ApiToken, User
from dashboard.people.invitations import unanswered, why_not_invitable
from dashboard.people.onboarding.rosters import Entry, Roster, is_address, pattern_of
from dashboard.reclaim.models import Mode, Policy
from fleet.models import Identity, Provider
from fleet.permissions import Role
from fleet.projects import project_tree
from fleet.providers.utils.text import clean, counted
from jobs.usage.people import Name, everyone

MAX_CHANGES = 2000  # rows, all of which are stored in one transaction
MAX_PERSONAL_NAME = 150
ROLES = (Role.VIEWER, Role.RESEARCHER)
BAD, CHANGE, LEFT_OUT, UNCHANGED = OUTCOMES = ("bad", "change", "left out", "unchanged")


@dataclass(frozen=True)
class Options:
    invite: bool = False
    namesakes: bool = False  # an account with the same user name is the same person, whatever its address


@dataclass
class Row:
    entry: Entry
    account: User | None = None  # as it will be
    creates: bool = False
    links: bool = False
    sets_address: bool = False
    invites: bool = False
    leads: list[str] = field(default_factory=list)  # the projects that the account gains as a coordinator
    notes: list[str] = field(default_factory=list)
    refused: str = ""  # BAD or LEFT_OUT, and then the only note says why

    @property
    def outcome(self) -> str:
        return self.refused or (CHANGE if self.steps else UNCHANGED)

    @property
    def steps(self) -> list[str]:
        steps = {"create": self.creates, "link": self.links, "set address": self.sets_address, "invite": self.invites}
        return [name for name, wanted in steps.items() if wanted]

    @property
    def label(self) -> str:
        name = clean(self.entry.name, 60)
        return f"Line {self.entry.line}" + (name and f" ({name})") if self.entry.line else name


@dataclass
class Plan:
    roster: Roster
    rows: list[Row]

    @cached_property
    def by_outcome(self) -> dict[str, list[Row]]:
        return {outcome: [row for row in self.rows if row.outcome == outcome] for outcome in OUTCOMES}

    @cached_property
    def counts(self) -> dict[str, int]:
        steps = Counter(step for row in self.rows for step in row.steps)
        return {
            "accounts": steps["create"],
            "links": steps["link"],
            "addresses": steps["set address"],
            "invitations": steps["invite"],
            "leads": len({row.account.username for row in self.rows if row.leads and row.account}),
            **{outcome.replace(" ", "_"): len(self.by_outcome[outcome]) for outcome in (BAD, LEFT_OUT, UNCHANGED)},
        }

    @cached_property
    def stores_pattern(self) -> bool:
        pattern = self.roster.pattern
        return pattern is not None and pattern.described() != pattern_of(pattern.provider).described()

    @property
    def changes_anything(self) -> bool:
        return bool(self.by_outcome[CHANGE]) or self.stores_pattern

    @property
    def summary(self) -> str:
        counts = self.counts
        parts = {
            counted(counts["accounts"], "new account"): counts["accounts"],
            counted(counts["links"], "linked name"): counts["links"],
            f"an address for {counted(counts['addresses'], 'account')}": counts["addresses"],
            counted(counts["invitations"], "invitation"): counts["invitations"],
            "the provider's pattern": self.stores_pattern,
        }
        return ", ".join(text for text, amount in parts.items() if amount) or "nothing to change"

    @property
    def notices(self) -> list[str]:
        found, pattern = list(self.roster.notices), self.roster.pattern
        if settings.OIDC and self.counts["accounts"]:
            found.append(f"Each new account goes to whoever first signs in with {settings.OIDC.name} under its name.")
        if not settings.EMAIL_HOST:
            links = " You get the invitations' links to pass on yourself." if self.counts["invitations"] else ""
            found.append(f"No mail server is set up, so no mail reaches anyone until GPUDECK_EMAIL_URL is set.{links}")
        elif self.counts["links"] + self.counts["addresses"] and Policy.objects.filter(mode=Mode.ENFORCE).exists():
            found.append(
                "Reclaim is enforced. Once mail reaches these people, it can warn them and stop their idle jobs."
            )
        if pattern and pattern.automatic:
            found.append(f"From now on, each new owner of a job on {pattern.provider} gets an account, uninvited.")
        return found

    @cached_property
    def fingerprint(self) -> str:
        """Of all that it would change, and all that its preview says about that."""
        changes = [
            (it.entry.provider.pk, it.entry.name, it.steps, it.leads, it.notes, it.account.pk, _facts(it.account))
            for it in self.by_outcome[CHANGE]
            if it.account and it.entry.provider
        ]
        pattern = self.roster.pattern and (self.roster.pattern.provider_id, self.roster.pattern.described())
        return hashlib.sha256(ascii((changes, pattern)).encode()).hexdigest()[:32]


def _facts(account: User) -> tuple[object, ...]:
    return account.username, account.email, account.first_name, account.last_name, str(account.role), account.uses_sso


def plan(roster: Roster, options: Options) -> Plan:
    planner = _Planner(options, from_file=roster.pattern is None)
    # The site's own user names come first, so that no namesake's row takes one by standing higher in a file.
    in_turn = sorted(enumerate(roster.entries), key=lambda pair: pair[1].provider not in planner.site_wide)
    decided = {place: planner.row(entry) for place, entry in in_turn}
    rows = [decided[place] for place in sorted(decided)]
    for row in rows:
        planner.add_side_effects(row)
    return Plan(roster, rows)


class _Unfit(Exception):
    """Why a row cannot be done."""


class _Planner:
    """Holds the accounts and links as they will be after the rows so far."""

    def __init__(self, options: Options, *, from_file: bool) -> None:
        self.options, self.from_file, self.tree = options, from_file, project_tree()
        self.providers, self.people = Provider.objects.defer("facts").in_bulk(), everyone()
        self.site_wide = [item for item in self.providers.values() if item.settings.get("same_usernames")]
        users = User.objects.in_bulk()
        self.accounts = {user.username: user for user in users.values()}
        self.alike: dict[str, list[User]] = defaultdict(list)
        self.by_address: dict[str, User] = {}
        for user in users.values():
            self._index(user)
        links = Identity.objects.values_list("provider", "username", "user")
        self.links = {(pk, name): users[user] for pk, name, user in links if user in users}
        self.invited = set(unanswered().values_list("user__username", flat=True))
        self.with_tokens = set(ApiToken.objects.values_list("user", flat=True))
        self.first_rows: dict[Name, Entry] = {}
        self.changes = 0
        self._seen: dict[int, dict[str, set[str]]] = {}

    def _index(self, user: User) -> None:
        self.alike[folded(user.username)].append(user)
        if user.email:
            self.by_address.setdefault(user.email.casefold(), user)

    def _spellings(self, provider: Provider, name: str) -> set[str]:
        """The provider's names that read like this one."""
        if provider.pk not in self._seen:
            found = self._seen[provider.pk] = {}
            for seen in seen_at(provider):
                found.setdefault(folded(seen), set()).add(seen)
        return self._seen[provider.pk].get(folded(name), set())

    def _holder(self, provider: Provider, name: str) -> User | None:
        return self.links.get((provider.pk, name)) or (self.accounts.get(name) if provider in self.site_wide else None)

    def row(self, entry: Entry) -> Row:
        """A fault in a file stops it all, since an admin can mend it. A provider's names are as they are."""
        if entry.left_out:
            return Row(entry, notes=[entry.left_out], refused=LEFT_OUT)
        try:
            return self._decide(entry)
        except _Unfit as why:
            return Row(entry, notes=[str(why)], refused=BAD if self.from_file else LEFT_OUT)

    def _decide(self, entry: Entry) -> Row:
        provider = entry.provider
        holder = provider and self._holder(provider, entry.name)
        if provider is None or (entry.fault and (self.from_file or not holder)):
            raise _Unfit(entry.fault)
        _check_cells(entry)
        row = Row(entry)
        if self.from_file:
            self._check_name(row, provider, linked=holder is not None)
        if holder and entry.account and folded(entry.account) != folded(holder.username):
            raise _Unfit(f"This name belongs to {holder}. To move it, unlink it or link it on the other's page.")
        account = row.account = holder or self._account_for(entry, provider)
        row.creates, row.links = account.username not in self.accounts, holder is None
        if account.pk or not row.creates:
            self._compare(row, account)
        row.invites = self.options.invite and self._wants_invitation(row, account)
        if row.steps and self.changes >= MAX_CHANGES:
            why = f"One import changes at most {MAX_CHANGES:,} rows. Repeat it for the rest."
            return Row(entry, notes=[why], refused=LEFT_OUT)
        if row.steps:
            self._commit(row, provider, account)
        return row

    def _check_name(self, row: Row, provider: Provider, *, linked: bool) -> None:
        entry = row.entry
        first = self.first_rows.setdefault((provider.pk, entry.name), entry)
        if (first.email.casefold(), first.account) != (entry.email.casefold(), entry.account):
            raise _Unfit(f"Line {first.line} has this name too, with another address or account.")
        spellings = self._spellings(provider, entry.name)
        if spellings and entry.name not in spellings:
            raise _Unfit(f"{provider} spells this name “{min(spellings)}”, and jobs go by the exact spelling.")
        if not (spellings or linked):
            row.notes.append(f"{provider} has shown no job or member of this name yet.")

    def _account_for(self, entry: Entry, provider: Provider) -> User:
        twins = (item for item in self.providers.values() if item.cluster == provider.cluster)
        if not entry.account and (twin := next(filter(None, (self._holder(it, entry.name) for it in twins)), None)):
            return _active(twin)
        by_address = settings.OIDC and settings.OIDC.username_claim == "email"
        wanted = entry.account or (entry.email if by_address else entry.name)
        if not wanted:
            raise _Unfit("Single sign-on knows people by their e-mail address, and this name has none.")
        alike = self.alike.get(folded(wanted))
        if not alike:
            if not (entry.account or by_address or self.options.namesakes):
                self._check_no_namesake(provider, wanted)
            return _new_account(wanted, entry)
        account = _active(self.accounts.get(wanted, alike[0]))
        same_address = entry.email and entry.email.casefold() == account.email.casefold()
        if not (entry.account or same_address or self.options.namesakes):
            how = "name it in the column gpudeck_account" if entry.line else "link it on that account's page"
            raise _Unfit(
                f"There is another account named {account}, and no address shows that it is theirs. "
                f"If it is, {how}, or choose to link namesakes."
            )
        return account

    def _site_wide_with(self, name: str) -> list[Provider]:
        """The providers at which an account of this name would own jobs without a link."""
        return [it for it in self.site_wide if (it.pk, name) not in self.links and name in self._spellings(it, name)]

    def _check_no_namesake(self, provider: Provider, name: str) -> None:
        if provider in self.site_wide:
            return
        person = self.people.by_name.get((provider.pk, name))
        for other in self._site_wide_with(name):
            if not (person and (other.pk, name) in person.counted):
                raise _Unfit(
                    f"An account of this name would also own the jobs of {name} on {other}, who may be someone else. "
                    f"Import the users of {other} first, name another account, or choose to link namesakes."
                )

    def _compare(self, row: Row, account: User) -> None:
        entry = row.entry
        if entry.email and not account.email and account.is_active:
            if account.is_staff and not entry.account:
                row.notes.append(f"{account} would get an operator's mail, so set their address on their page.")
            else:
                row.sets_address = True
        elif entry.email.casefold() not in ("", account.email.casefold()) and (self.from_file or row.links):
            row.notes.append(f"{account} keeps their address, {account.email or 'which is empty'}.")
        if entry.role not in ("", account.role) or (row.links and account.is_staff):
            row.notes.append(f"{account} keeps their role, {account.role}.")

    def _wants_invitation(self, row: Row, account: User) -> bool:
        if account.username in self.invited or why_not_invitable(account):
            return False
        if account.is_staff or account.pk in self.with_tokens:  # its link would hand over a service's rights
            row.notes.append(f"{account} has API tokens or a high role. Invite them from their page, if at all.")
            return False
        return True

    def _commit(self, row: Row, provider: Provider, account: User) -> None:
        self.changes += 1
        if row.sets_address:
            account.email = row.entry.email
        if (row.creates or row.sets_address) and (other := self.by_address.get(account.email.casefold())):
            row.notes.append(f"The account {other} has this address too. They will count as two people.")
        if row.creates or row.sets_address:
            self._index(account)
        if row.creates:
            self.accounts[account.username] = account
        if row.links:
            self.links[provider.pk, row.entry.name] = account
        if row.invites:
            self.invited.add(account.username)
        if not account.email:
            row.notes.append("They have no address, so no mail reaches them.")

    def add_side_effects(self, row: Row) -> None:
        """Once all links are known: a new account also owns its name wherever user names are the site's own."""
        account, provider = row.account, row.entry.provider
        if not (account and provider and row.links):
            return
        gained = [(provider, row.entry.name)]
        one_person = provider in self.site_wide and account.username == row.entry.name  # already, on their page too
        for other in self._site_wide_with(account.username) if row.creates else ():
            gained.append((other, account.username))
            if not one_person:
                row.notes.append(f"They also get the jobs of {account} on {other}, which has the site's user names.")
        row.leads = sorted({project for at, name in gained for project in self.tree.coordinated_by(at.pk, [name])})
        if row.leads:
            row.notes.insert(0, lead_notice(row.leads))


def _check_cells(entry: Entry) -> None:
    if not 0 < len(entry.name) <= MAX_NAME or not entry.name.isprintable():
        raise _Unfit(f"Its user name must be one line of 1 to {MAX_NAME} characters.")
    if entry.email and not is_address(entry.email):
        raise _Unfit(f"“{clean(entry.email, 80)}” is not an e-mail address.")
    if entry.role not in ("", *Role):
        raise _Unfit(f"“{clean(entry.role, 40)}” is not a role. Write {' or '.join(ROLES)}.")
    if max(len(entry.first_name), len(entry.last_name)) > MAX_PERSONAL_NAME:
        raise _Unfit(f"A first or last name is at most {MAX_PERSONAL_NAME} characters.")


def _active(account: User) -> User:
    if not account.is_active:
        raise _Unfit(f"The account {account} is deactivated.")
    return account


def _new_account(username: str, entry: Entry) -> User:
    try:
        User._meta.get_field("username").run_validators(username)
        usable = username == User.normalize_username(username)
    except ValidationError:
        usable = False
    if not usable:
        raise _Unfit(
            f"“{clean(username, 60)}” cannot name an account, which takes only letters, digits and @ . + - _. "
            "Give one in a file's column gpudeck_account."
        )
    if entry.role not in ("", *ROLES):
        raise _Unfit("An import makes only viewers and researchers. Raise a role afterwards, on the person's page.")
    first, last = (clean(" ".join(text.split()), MAX_PERSONAL_NAME) for text in (entry.first_name, entry.last_name))
    account = User(username=username, email=entry.email, first_name=first, last_name=last)
    account.role, account.uses_sso = entry.role or Role.RESEARCHER, bool(settings.OIDC)
    account.set_unusable_password()
    return account
