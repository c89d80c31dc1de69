"""Jobs and pods as gpudeck's jobs: `workloads` finds them, `reasons` explains waits, and `reports` joins the two."""
