"""Where `sf.compile` differs from eager on PyTorch's samples: it refuses, or it rounds otherwise.

A key is an OpInfo's full name, alone or with an aspect or a dtype. A listed operator is still
compared: one that is refused may raise, but may not give a wrong result.
"""

REFUSED = {
    "as_strided.partial_views": "reads memory outside its input",
    ("roll", "numbers"): "an axis out of range, which eager lets pass for an empty tensor",
    ("grid_sampler_2d", "numbers"): "a mode that does not exist, which eager lets pass",
    ("max_pool2d_with_indices_backward", "numbers"): "indices of another shape than the windows'",
    ("view_copy", "aliasing"): "PyTorch cannot trace it for a tensor with gaps",
    (
        "nn.functional.cross_entropy",
        "writes",
    ): "its backward reads the logits, and eager's does not",
    ("randn", "out"): "PyTorch cannot trace it",
    "combinations": "PyTorch cannot trace it",
}

# The greatest distance from eager's result.
ROUNDED = {
    # PyTorch's tracer rewrites these in floats, where eager has fixed point.
    ("nn.functional.interpolate.bilinear", "uint8"): 1,
    ("nn.functional.interpolate.bicubic", "uint8"): 2,
    ("nn.functional.upsample_bilinear", "uint8"): 1,
}


def is_refusal(error):
    """Whether PyTorch cannot trace the operator, or its gradient, over symbolic sizes."""
    return "with symbolic sizes" in str(error)
