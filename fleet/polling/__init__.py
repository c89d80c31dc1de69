"""The poll engine: `schedule` finds due feeds, `engine` runs one, and registered stores write its report."""
