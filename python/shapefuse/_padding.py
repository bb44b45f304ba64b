"""Strides rounded up so that every row starts aligned."""

from collections.abc import Iterable, Mapping

from shapefuse import _C


def padded_strides(
    sizes: Iterable[int | _C.Expr],
    strides: Iterable[int | _C.Expr],
    itemsize: int,
    **options: bool | int | str,
) -> tuple[int | _C.Expr, ...]:
    """The strides that padding gives a layout, in elements, as ints or expressions.

    The options and their defaults are `comprehensive_padding=True`, `padding_alignment_bytes=128`,
    `padding_stride_threshold=1024`, `pad_dynamic_shapes=False` (or True, or "auto") and
    `pad_channels_last=False`. `pad_outputs` is accepted and changes nothing here.
    """
    return _C.padded_strides(tuple(sizes), tuple(strides), itemsize, options)


def check_options(options: Mapping[str, object]) -> None:
    """Refuses a wrong option now, rather than when some graph first needs it."""
    padding = dict(options)
    if not isinstance(padding.pop("use_libraries", True), bool):
        raise _C.ArgumentError("option 'use_libraries' must be True or False.")
    _C.padded_strides((), (), 1, padding)
