from django.dispatch import Signal

# The worker sends it outside any transaction, with the `snapshot`, its `blockers` and whether those are `current`.
blockers_found = Signal()
