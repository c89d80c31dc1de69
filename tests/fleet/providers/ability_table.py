"""Makes the table of provider against ability in the docs: `python -m tests.fleet.providers.ability_table`."""

import re

from fleet.providers.registry import kinds
from tests.support.tools import ROOT

PAGE = ROOT / "docs" / "providers" / "README.md"
SHOWS = ("jobs", "servers", "start progress", "logs", "nodes", "metrics", "quotas", "projects", "cost", "training")
VERBS = {"stop": "Stop", "extend": "Extend", "rerun": "Rerun", "drain": "Drain and resume"}


def table():
    rows = [["Kind", *(name.capitalize() for name in SHOWS), *VERBS.values(), "Other actions", "Verified against"]]
    rows.append(["---"] * len(rows[0]))
    for kind, adapter in kinds().items():
        support = adapter.support
        ticks = ["✓" if name in (*support.shows, *support.verbs) else "" for name in (*SHOWS, *VERBS)]
        others = ", ".join(verb.replace("_", " ") for verb in support.verbs if verb not in (*VERBS, "resume"))
        rows.append([f"[{adapter.title}]({kind}.md)", *ticks, others, support.verified])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def current_page():
    return re.sub(r"(?m)(^\|.*\n)+", lambda _: table(), PAGE.read_text(), count=1)


if __name__ == "__main__":
    PAGE.write_text(current_page())
