"""Usage and budgets.

`runs` reads what each attempt held, `totals` adds that up by day, and `ledger` keeps the totals current.
`reports` reads them, and `budgets` compares the result with a limit.
"""
