"""Sequence-parallel attention, one strategy a file, on the process groups of mesh.py."""
