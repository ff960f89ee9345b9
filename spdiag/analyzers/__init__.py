"""Think: turn trace tables into reports."""
