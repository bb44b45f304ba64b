"""The operators whose OpInfo samples are not compared with eager, each with its reason.

Random operators are left out too, since they draw other numbers than eager. test_training.py tests
their distributions.
"""

_UNSET = (
    "empty empty_like empty_permuted empty_strided new_empty new_empty_strided resize_ resize_as_"
)
_RESAMPLING = "interpolate.bilinear interpolate.bicubic upsample_bilinear"

# By the OpInfo's full name, or by that and a dtype.
EXCEPTIONS: dict[str | tuple[str, str], str] = {
    **dict.fromkeys(_UNSET.split(), "returns memory that was never set"),
    **dict.fromkeys(
        [(f"nn.functional.{name}", "uint8") for name in _RESAMPLING.split()],
        "PyTorch's tracer rewrites it, in a form that may differ by 2 from eager's fixed point",
    ),
    "as_strided.partial_views": "reads memory outside its input, which is refused",
    "combinations": "PyTorch cannot trace it",
    "nn.functional.gaussian_nll_loss": "branches on its data, so it is not one graph",
    "tensor_split": "PyTorch cannot trace it when the places to split are a tensor",
    ("index_fill", "float32"): "PyTorch cannot trace its gradient for a tensor value",
}
