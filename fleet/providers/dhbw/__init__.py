"""DHBW Cloud: servers, batch jobs, GPU nodes, inference machines and budgets."""
