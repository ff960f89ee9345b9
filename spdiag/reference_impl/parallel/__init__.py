"""Sequence-parallel attention: the process groups in mesh.py, and the strategies that strategy.py composes."""
