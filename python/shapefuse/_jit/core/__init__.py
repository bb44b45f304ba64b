"""Tracing, whatever the library: guards, captured state, views and results."""
