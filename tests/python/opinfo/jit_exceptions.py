"""Where `sf.jit` differs from eager on PyTorch's samples, in the form of `exceptions.py`."""

import shapefuse as sf
from opinfo import exceptions

REFUSED = {
    "as_strided.partial_views": "reads memory outside its input",
    ("roll", "numbers"): "an axis out of range, which eager lets pass for an empty tensor",
    ("grid_sampler_2d", "numbers"): "a mode that does not exist, which eager lets pass",
    ("max_pool2d_with_indices_backward", "numbers"): "PyTorch takes only plain ints for its window",
    ("nn.functional.cross_entropy", "writes"): "its backward reads the logits",
    ("kron", "writes"): "eager's backward reads the operands too, but does not see them change",
    ("addbmm", "in_place"): "a target that must be resized",
    ("masked_select", "out"): "an out that must be resized",
    ("nonzero", "out"): "an out that must be resized",
}

ROUNDED = {
    **exceptions.ROUNDED,
    # Eager rounds a step, or a mean, to 16 bits.
    ("linspace.tensor_overload", "float16"): 2**-8,
    ("nn.functional.instance_norm", "bfloat16"): 2**-3,
}


def is_refusal(error):
    """Whether sf.jit has said that it lacks the operator, or this form of it."""
    reasons = "cannot trace", "unbacked", "does not compute", "but the call runs on"
    return isinstance(error, sf.Error) and any(words in str(error) for words in reasons)
