"""Machines with no scheduler or exporter, read with `nvidia-smi -q -x`."""
