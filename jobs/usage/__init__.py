"""Usage and budgets.

`runs` reads what each attempt held, and `ledger` adds that up by day and keeps the totals current.
`reports` reads them, and `budgets` compares the result with a limit.
"""
