"""Both PyTorch front ends against eager, over PyTorch's own samples of its operators."""
