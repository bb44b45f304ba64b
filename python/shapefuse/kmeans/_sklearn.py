"""What KMeans takes from scikit-learn where that is installed, and does for itself elsewhere."""

import inspect
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from shapefuse._C import ArgumentError

try:
    from sklearn import base, exceptions
    from sklearn.utils.validation import validate_data
except ImportError:
    base = None


class _PlainEstimator:
    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Self:
        if unknown := params.keys() - self.get_params().keys():
            raise ArgumentError(f"{type(self).__name__} has no parameter {min(unknown)!r}.")
        vars(self).update(params)
        return self

    def _read_array(self, values: Any, dtypes: list[Any], fitting: bool, least: int) -> np.ndarray:
        array = np.asarray(values)
        return (
            array if array.dtype in dtypes or array.dtype.kind == "c" else array.astype(dtypes[0])
        )


if TYPE_CHECKING or base is None:
    Estimator = _PlainEstimator
    NotFittedError = ArgumentError
    ConvergenceWarning = UserWarning
else:
    NotFittedError = exceptions.NotFittedError
    ConvergenceWarning = exceptions.ConvergenceWarning

    class Estimator(
        base.ClassNamePrefixFeaturesOutMixin,
        base.TransformerMixin,
        base.ClusterMixin,
        base.BaseEstimator,
    ):
        def _read_array(
            self, values: Any, dtypes: list[Any], fitting: bool, least: int
        ) -> np.ndarray:
            """Also keeps and checks a data frame's column names. The library finds NaN itself."""
            return validate_data(
                self,
                values,
                reset=fitting,
                dtype=dtypes,
                ensure_all_finite=False,
                ensure_min_samples=least,
            )

        def __sklearn_tags__(self) -> Any:
            tags = super().__sklearn_tags__()
            tags.transformer_tags.preserves_dtype = ["float64", "float32"]
            return tags
