"""The installation that `benchmarks.pages` and `benchmarks.load` measure."""
