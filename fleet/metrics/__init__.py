"""Readings: the latest for each machine, their history, and the faults that they show."""
