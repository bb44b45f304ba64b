"""Tracing PyTorch's operators, and joining the programs to its autograd."""
