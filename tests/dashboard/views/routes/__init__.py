"""More rows for the table in test_routes.py. Each module has `ROUTES`, and `prepare(ids, person)` for their ids."""

ANYONE, SIGNED_IN, OWNER, OPERATOR, ADMIN, NOBODY = range(6)  # each is the first of the roles that may
