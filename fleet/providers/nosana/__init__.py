"""Nosana, a GPU marketplace: deployments, and the jobs that they post."""
