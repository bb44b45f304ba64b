"""The PyTorch front ends. Nothing outside this package imports PyTorch."""
