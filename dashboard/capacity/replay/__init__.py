"""Asking for a what-if replay, and its answer."""
