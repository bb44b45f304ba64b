"""The operators whose OpInfo samples are not compared with eager, each with its reason."""

_RANDOM = "draws other random numbers than eager; test_training.py tests the distributions"
_UNSET = "returns memory that was never set"

# By the OpInfo's full name, or by that and a dtype.
EXCEPTIONS: dict[str | tuple[str, str], str] = {
    **dict.fromkeys(
        ["empty", "empty_like", "empty_permuted", "empty_strided", "new_empty"], _UNSET
    ),
    **dict.fromkeys(["new_empty_strided", "resize_", "resize_as_"], _UNSET),
}
