"""Finding each kind's conditions in the database. A check only reads; `ledger` turns what it finds into alerts."""
