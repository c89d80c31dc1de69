"""Slurm's jobs: `listing` and `history` read their records, and `reports` makes reports of them."""
