"""A researcher asks for GPUs ahead of a deadline, and an operator makes the reservation."""
