"""Read: torch.profiler traces into typed tables."""
