"""Where `sf.compile` differs from eager on PyTorch's samples: it refuses, or it rounds otherwise.

A key is an OpInfo's full name, alone or with an aspect or a dtype. A listed operator is still
compared: one that is refused may raise, but may not give a wrong result.
"""

REFUSED = {
    "as_strided.partial_views": "reads memory outside its input",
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
