"""Compare two runs: is B faster, by how much, and why?"""
