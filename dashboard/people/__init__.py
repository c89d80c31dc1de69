"""A person's page, and linking or inviting the owners of jobs."""
