"""Replays a period's jobs on another fleet."""
