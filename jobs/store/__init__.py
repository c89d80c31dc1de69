"""From reports to rows: `feeds` decides what to write, `merge` folds one report into one job."""
