"""`torch.compile` and `sf.compile`. The other PyTorch front ends share `host`."""
