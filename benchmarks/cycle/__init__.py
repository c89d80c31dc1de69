"""The parts of `benchmarks.metrics_cycle`."""
