"""Bundles: a program and its weights in one file."""

from shapefuse._bundle.exporting import export
from shapefuse._bundle.loading import Model, load

__all__ = ["Model", "export", "load"]
