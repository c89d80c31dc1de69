"""What the searches of jobs and nodes have in common."""

from fleet.actions.targets import Invalid
from fleet.models import Node
from fleet.providers.utils import hostlist

MAX_HOSTS = 1000


def hosts_in(text: str) -> list[str]:
    """The names in a host list such as `gpu[01-02],login`, and none for other text.

    An array's id can look like one too, as in `7_[1-5000]`. So a list that is too long is an error only if the name of
    some node begins as it does.
    """
    if "[" not in text and "," not in text:
        return []
    try:
        return hostlist.expand(text, MAX_HOSTS)
    except hostlist.TooManyHosts:
        starts = text.partition("[")[0].rpartition(",")[2].strip()
        if Node.objects.filter(name__istartswith=starts).exists():
            raise Invalid(f"“{text}” names more than {MAX_HOSTS:,} nodes. Give a shorter range.") from None
    except ValueError:
        pass
    return []
