"""The capacity report's page and files."""
