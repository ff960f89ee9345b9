"""Re-time a run under a change, from the dependencies between its host calls, kernels and collectives."""
