"""The workload: models, parallel strategies, attention, kernels and schedulers."""
