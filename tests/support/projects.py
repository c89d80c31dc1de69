"""Projects, and the three ways of leading one."""

from fleet.models import ProjectLead, ProjectSettings, ProjectSource, SignOnGroup
from fleet.projects import rights_changed

WAYS = ("named", "group", "coordinator")


def list_project(provider, name, **listed):
    """As if the provider had listed it, with a `parent`, `members` or `coordinators`."""
    values = {"listed": True, "kind": "account"} | listed
    source, _ = ProjectSource.objects.update_or_create(provider=provider, name=name, defaults=values)
    rights_changed()
    return source


def state_project(name, **stated):
    """What an admin says of it. `parent` and `joined_to` are names, which get a row too."""
    for field in ("parent", "joined_to"):
        if stated.get(field):
            stated[field] = state_project(stated[field]).key
    row, _ = ProjectSettings.objects.update_or_create(
        key=name.casefold(), defaults=stated, create_defaults={"name": name} | stated
    )
    rights_changed()
    return row


def make_lead(user, name, provider=None, way="named"):
    """With a provider, the project is listed there. A coordinator needs one that has the site's user names."""
    source = provider and list_project(provider, name)
    if way == "coordinator":
        list_project(provider, name, coordinators=[*source.coordinators, user.username])
    elif way == "group":
        state_project(name, lead_groups=[f"{name}-leads"])
        SignOnGroup.objects.create(user=user, name=f"{name}-leads")
    else:
        ProjectLead.objects.create(project=state_project(name), user=user)
    rights_changed()
    return user


def remove_lead(user):
    """From all that they lead, in whichever way."""
    ProjectLead.objects.filter(user=user).delete()
    SignOnGroup.objects.filter(user=user).delete()
    for source in ProjectSource.objects.all():
        if user.username in source.coordinators:
            source.coordinators.remove(user.username)
            source.save()
    rights_changed()
