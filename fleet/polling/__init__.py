"""Polling providers: `engine` runs a feed, `validation` checks its report, and `stores` writes nodes and quotas."""
