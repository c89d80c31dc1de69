"""The projects feed: the hub's groups. They are read from its users, which takes no scope beyond `read:users`."""

from collections import defaultdict

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import Records
from fleet.providers.jupyterhub import schemas
from fleet.providers.jupyterhub.client import JupyterHubClient
from fleet.providers.reports import ProjectListing, ProjectReport


def list_groups(client: JupyterHubClient) -> ProjectListing:
    users = Records[schemas.User]().read(client.users(), schemas.User, lambda user: user, lambda plain: plain["name"])
    if users.items and all(user.groups is None for user in users.items):
        raise ProviderError(Cause.FORBIDDEN, "The token cannot see groups: it lacks the scope read:users.")
    if users.notices:  # the skipped user may be in any group
        raise ProviderError(Cause.BAD_REPLY, f"The groups' members are not all known. {users.notices[0]}")
    members = defaultdict(list)
    for user in users.items:
        for group in user.groups or ():
            members[group].append(user.name)
    return ProjectListing(
        projects=[ProjectReport(name=name, kind="group", members=tuple(names)) for name, names in members.items()]
    )
