"""Adapters: plain Python that talks to a provider and returns typed reports. No Django, no database."""
