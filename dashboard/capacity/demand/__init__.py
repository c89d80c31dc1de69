"""The parts of the capacity page about waits, peak memory and GPUs that stood free, and their files."""
