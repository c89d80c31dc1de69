"""Backups that any later release can restore, into either kind of database."""
