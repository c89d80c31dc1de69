"""What can be done to a server, by its state and the token's scopes."""

from collections.abc import Iterable, Sequence

from fleet.providers.base import Ability
from fleet.providers.jupyterhub.servers import STARTING_STATES, Notes, notes_of
from fleet.providers.reports import ENDED_STATES, JobReport, JobState

STOP = ("delete:servers", "servers")
START = ("servers", "start:servers")  # the narrower one is new in 6.0
NO_EXTEND = "JupyterHub gives servers no time limit, so there is nothing to extend."


def among(scopes: Iterable[str], names: Sequence[str]) -> list[str]:
    """Those of these names, with or without a filter."""
    return [scope for scope in scopes if scope.partition("!")[0] in names]


def _lacks(scopes: Sequence[str], names: Sequence[str], doing: str, notes: Notes) -> str:
    filters = {scope.partition("!")[2] for scope in among(scopes, names)}
    fitting = {"", f"user={notes.user}", f"server={notes.user}/{notes.server}"}
    fitting |= {f"group={group}" for group in notes.groups or ()}
    # Where the token cannot see groups, only the hub can tell.
    if filters & fitting or (notes.groups is None and any(text.startswith("group=") for text in filters)):
        return ""
    return f"gpudeck's token may not {doing} this server: it lacks the scope {names[0]}{' for it' if filters else ''}."


def abilities(job: JobReport, scopes: Sequence[str]) -> dict[str, Ability]:
    notes = notes_of(job)
    no_stop, no_start = _lacks(scopes, STOP, "stop", notes), _lacks(scopes, START, "start", notes)
    options = f"the same options{notes.options and f' ({notes.options})'}"
    if job.state in ENDED_STATES:
        current = job.listed and job.native_state != "removed"
        past = "" if current else "The server has since been started again or removed, or it stopped too long ago."
        stop = Ability("The server is not running.")
        rerun = Ability(past or no_start, f"The server starts with {options}.", "Start again")
    elif job.state is JobState.STOPPING:
        stop = Ability("The server is already stopping.")
        rerun = Ability("The server is stopping. Start it again once it has stopped.", label="Restart")
    else:
        loss = "Its kernels and terminals end, and unsaved work is lost."
        if job.state in STARTING_STATES:
            loss = "The start is cancelled, and loses its place in any queue."
        stop = Ability(no_stop, f"{loss} The hub keeps the server's name and options.")
        rerun = Ability(no_stop or no_start, f"{loss} It then starts with {options}, and may have to wait.", "Restart")
    return {"stop": stop, "extend": Ability(NO_EXTEND), "rerun": rerun}
