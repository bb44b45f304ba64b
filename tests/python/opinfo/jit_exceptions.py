"""Where `sf.jit` differs from eager on PyTorch's samples, in the form of `exceptions.py`."""

import shapefuse as sf
from opinfo import exceptions

REFUSED = {"as_strided.partial_views": "reads memory outside its input"}

ROUNDED = {**exceptions.ROUNDED}


def is_refusal(error):
    """Whether sf.jit has said that it lacks the operator, or this form of it."""
    reasons = "cannot trace", "unbacked", "does not compute"
    return isinstance(error, sf.Error) and any(words in str(error) for words in reasons)
