"""The stored form of a fitted model."""

from typing import Any

from shapefuse._C import ArgumentError

FORMAT = 1


class Stored:
    """Pickles the attributes with a format number, and without the process group."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "process_group": None, "_format": FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = dict(state)
        found = attributes.pop("_format", None)
        if found != FORMAT:
            raise ArgumentError(
                f"this {type(self).__name__} was pickled in format {found}, and this Shapefuse "
                f"reads format {FORMAT}. Upgrade Shapefuse, or fit the model again."
            )
        vars(self).update(attributes)
