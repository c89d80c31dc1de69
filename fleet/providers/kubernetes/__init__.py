"""Kubernetes: Jobs and other pods that ask for GPUs, nodes, ResourceQuotas and pod logs."""
