"""The simulated fleet itself. Plain Python: no Django, and no clock but the one that it is given."""
