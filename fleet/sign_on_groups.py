"""The groups that single sign-on last named for a person. An admin can make a group the leads of a project."""

from collections.abc import Iterable

from django.db.models import Model

from fleet import audit
from fleet.models import ProjectSettings, SignOnGroup
from fleet.projects import rights_changed

MAX_GROUPS, MAX_NAME = 1000, 255


def store_groups(person: Model, groups: Iterable[str]) -> None:
    """Call it in the transaction that has locked the person. Pages are drawn again only if what they lead changes."""
    rows = SignOnGroup.objects.filter(user=person.pk)
    before = set(rows.values_list("name", flat=True))
    # A name is never cut or cleaned to fit, since it could then pass for another group.
    given = {name for name in groups if 0 < len(name) <= MAX_NAME and name.isprintable()}
    if given == before:
        return
    leading = {name for names in ProjectSettings.objects.values_list("lead_groups", flat=True) for name in names}
    after = set(sorted(given, key=lambda name: (name not in leading, name))[:MAX_GROUPS])
    rows.filter(name__among=before - after).delete()
    SignOnGroup.objects.bulk_create([SignOnGroup(user_id=person.pk, name=name) for name in sorted(after - before)])
    if (before ^ after) & leading:
        old, new = ({"groups that lead projects": sorted(names & leading)} for names in (before, after))
        audit.record("change", "person", person, old, new)
        rights_changed()
