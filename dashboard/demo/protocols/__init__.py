"""The simulated fleet, as its providers would tell it over HTTP."""
