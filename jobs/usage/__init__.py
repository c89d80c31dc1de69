"""Usage and budgets.

`runs` reads what each attempt held, `split` cuts that into days, and `ledger` keeps the sums of those that have ended.
`report` adds the ones still going, and `budgets` compares the result with a limit.
"""
