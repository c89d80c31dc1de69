"""Lightning AI: jobs, the nodes of its Kubernetes clusters, balances and incidents."""
