"""Storing a plan, all of it or nothing, and linking the owners who appear later."""

from contextlib import suppress

from django.db import IntegrityError, transaction

from dashboard.accounts.linking import owners_at
from dashboard.accounts.models import User
from dashboard.people import invitations
from dashboard.people.models import AddressPattern
from dashboard.people.onboarding import plans
from dashboard.people.onboarding.plans import BAD, CHANGE, Options, Plan, Row, plan
from dashboard.people.onboarding.rosters import Roster, of_provider, pattern_of
from fleet import audit
from fleet.actions.targets import Invalid, Refusal
from fleet.db import CHUNK
from fleet.models import Identity
from fleet.projects import rights_changed

BAD_ROWS_NAMED = 10
AUTOMATIC = audit.Author("Address pattern", "pattern")  # no person can have a name with a space


class Outdated(Refusal):
    def __init__(self) -> None:
        super().__init__("Something has changed since the preview, so nothing was done. Look at the preview again.")


def apply(roster: Roster, options: Options, fingerprint: str) -> Plan:
    """Only if the plan is still the one whose preview had that fingerprint."""
    try:
        with transaction.atomic():
            fresh = plan(roster, options)
            if bad := fresh.by_outcome[BAD]:
                named = " ".join(f"{row.label}: {row.notes[0]}" for row in bad[:BAD_ROWS_NAMED])
                more = f" {len(bad) - BAD_ROWS_NAMED:,} more rows are bad." if len(bad) > BAD_ROWS_NAMED else ""
                raise Invalid(f"Nothing was done. {named}{more}")
            if fresh.changes_anything and fresh.fingerprint != fingerprint:
                raise Outdated
            if roster.pattern and fresh.changes_anything:
                _store_pattern(roster.pattern, fresh)
            _store(fresh.by_outcome[CHANGE])
    except IntegrityError:  # another admin was quicker
        raise Outdated from None
    return fresh


def _store_pattern(pattern: AddressPattern, done: Plan) -> None:
    """Members who have an account by now count as tried, or their first job would undo an admin's unlinking."""
    if pattern.automatic:
        linked = (row.entry.name for row in done.rows if row.account)
        pattern.considered = sorted({*pattern_of(pattern.provider).considered, *owners_at(pattern.provider), *linked})
    if pattern.automatic or done.stores_pattern:
        with audit.changing("address_pattern", pattern, AddressPattern.described):
            pattern.save()


def _store(rows: list[Row]) -> None:
    changes = [(row, row.account, row.entry.provider) for row in rows if row.account and row.entry.provider]
    User.objects.bulk_create([account for row, account, _ in changes if row.creates], CHUNK)
    links = [
        Identity(provider=provider, username=row.entry.name, user=account)
        for row, account, provider in changes
        if row.links and not (provider.settings.get("same_usernames") and account.username == row.entry.name)
    ]
    Identity.objects.bulk_create(links, CHUNK)
    for row, account, provider in changes:
        recorded = dict(audit.values_of(account, User.AUDITED)) if row.creates else {}
        if row.sets_address:
            if not User.objects.filter(pk=account.pk, email__in=("", account.email)).update(email=account.email):
                raise Outdated
            recorded |= audit.values_of(account, ["email"])
        if row.links:
            recorded |= {"linked name": f"{row.entry.name} on {provider}", "leads": row.leads}
        if recorded:
            verb = "add" if row.creates else "link" if row.links else "change"
            audit.record(verb, "person", account, after=recorded, reason="Part of an import.")
    if invited := [account for row, account, _ in changes if row.invites]:
        invitations.invite(invited)
    if any(row.links for row in rows):
        rights_changed()


def link_later_owners() -> None:
    """It only makes new accounts, or adds a name to the account that has both that name and that address."""
    automatic = AddressPattern.objects.filter(automatic=True, provider__archived_at=None)
    for known in automatic.select_related("provider"):
        if not (new := owners_at(known.provider) - set(known.considered)):
            continue
        with suppress(IntegrityError), transaction.atomic(), audit.acting_as(AUTOMATIC):  # or else at the next turn
            if pattern := automatic.select_for_update(of=["self"]).filter(pk=known.pk).first():
                names = sorted(new - set(pattern.considered))[: plans.MAX_CHANGES]
                rows = plan(of_provider(pattern, names), Options()).by_outcome[CHANGE]
                pattern.considered = sorted([*pattern.considered, *names])
                pattern.save(update_fields=["considered"])
                _store([row for row in rows if row.links and not row.sets_address])
