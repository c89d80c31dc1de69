"""Figures beside their targets, as Markdown."""

_VERDICTS = {True: "yes", False: "**no**", None: ""}


def print_table(columns, rows):
    """A row is a name, a figure for each column, a target, and whether that is met (None without one)."""
    head = ("Figure", *columns, "Target", "Met")
    for cells in (head, ["---"] * len(head), *((*row[:-1], _VERDICTS[row[-1]]) for row in rows)):
        print(f"| {' | '.join(cells)} |")
