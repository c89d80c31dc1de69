"""Usage and budgets.

`runs` reads what each attempt held, `split` cuts that into days, and `ledger` keeps the sums of those that have ended.
`report` adds those that are `ongoing`, and `budgets` compares the result with a limit.
"""
