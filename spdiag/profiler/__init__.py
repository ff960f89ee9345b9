"""Record: launch ranks, time them and write the run folder."""
