"""The ledger, and what is billed from it.

A job report becomes a fact in `sightings`, changes a run's intervals in `runs`, and is stored by `ledger`. `reports`
adds up the `figures` of ended runs from their `totals`, and of the `live` ones. Budgets and statements read reports.
"""
