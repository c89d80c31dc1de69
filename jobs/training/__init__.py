"""Training progress: `store` takes reports in, and `outlook` says what they mean."""
