"""`python -m tests.integration.ops.dump` prints every table as the models read it, which is not how a backup does."""

import json

from dashboard.cli.startup import start_django
from tests.releases.answers import all_models


def written(value):
    return bytes(value).hex() if isinstance(value, bytes | memoryview) else repr(value)


if __name__ == "__main__":
    start_django()
    from fleet import encryption

    tables = {model._meta.db_table: list(model._base_manager.order_by("pk").values()) for model in all_models()}
    for row in (row for rows in tables.values() for row in rows):
        row |= {name: encryption.decrypt(value) for name, value in row.items() if str(value).startswith("gAAAAA")}
    print(json.dumps(tables, default=written))
