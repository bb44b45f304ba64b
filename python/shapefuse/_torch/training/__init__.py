"""Graphs with a backward: where they are split, and what is saved between the two."""
