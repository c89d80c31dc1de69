"""How long the pages of projects and people take at a site with 500 projects and 5,000 people.

    .venv/bin/python -m benchmarks.project_pages [--size small|medium|large] [--embedded]

Each address is opened by the lead of a department of 25 projects and by an operator, as in `benchmarks.pages`, and
then by the lead with GPUDECK_PRIVATE_JOBS on.
"""

import argparse
import os
from datetime import timedelta

from benchmarks.pages import PAGE_MS, browsers, page_rows, page_times
from benchmarks.site import installation
from benchmarks.site.measuring import against, p95, print_table

PEOPLE = 5000


def addresses():
    from django.utils import timezone

    from benchmarks.site.seeding import LEAD

    today = timezone.localdate()
    year, month = f"from={today - timedelta(days=365)}&to={today}", f"{today.replace(day=1) - timedelta(days=1):%Y-%m}"
    return {
        "All projects": ["/projects/", "/projects/?q=lab1", "/api/v1/projects"],
        "A lab": ["/projects/lab07/", "/projects/lab21/", "/api/v1/projects/lab07"],
        "A department": ["/projects/department00/", "/api/v1/projects/department00"],
        "All people": ["/people/", "/people/?q=user01"],
        "A person": [f"/people/{LEAD}/", "/people/user519/"],
        "Search": [f"/search/?q={term}" for term in ("lab07", "user007", "department")],
        "Their jobs": [f"/jobs/?state={state}&project=department00" for state in ("active", "all")],
        "Usage of a month": ["/usage/", "/usage/?by=tree", "/usage/?project=department00&by=owner"],
        "Usage of a year": [f"/usage/?{year}", f"/usage/?{year}&by=tree", f"/usage/?{year}&project=department00"],
        "Statements": [f"/statements/{month}/", f"/statements/{month}/project/?tree=lab07"],
        "Statements to date": ["/statements/", f"/statements/{today:%Y-%m}/"],
        "Budgets": ["/budgets/", "/quotas/"],
        "Overview": ["/"],
        "A digest": ["/digest/"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    installation.add_options(parser)
    options = parser.parse_args()
    with installation.seeded(options, PEOPLE):
        from benchmarks.site.seeding import LEAD, keep_current

        for private in (False, True):
            os.environ["GPUDECK_PRIVATE_JOBS"] = str(private)
            with installation.serving("web") as port:
                keep_current()
                times = page_times(browsers(port, LEAD)[: 1 if private else None], addresses())
            every = [sample[0] for samples in times.values() for sample in samples]
            title = f"{installation.heading(options)}{', for the lead under privacy' * private}"
            print_table(title, [against(f"All {len(every):,} first requests, p95", p95(every), PAGE_MS, "ms")])
            columns = ["", "First", "Again", f"At most {PAGE_MS}", "Slowest"]
            print_table("p95 in ms", list(page_rows(times, None)), columns)


if __name__ == "__main__":
    main()
