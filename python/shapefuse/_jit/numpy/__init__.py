"""Tracing NumPy's operators."""
