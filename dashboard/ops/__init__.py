"""Keeping an installation running: backups, keys, upgrades and monitoring."""
