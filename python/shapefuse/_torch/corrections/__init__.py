"""What replaces the parts of PyTorch's tracer that `patches.py` lists."""
