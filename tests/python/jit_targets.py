"""Where the tests of sf.jit's tracer run. Only slow runs build kernels for them on a CPU."""

import pytest

_BUILT = [pytest.param(name, marks=pytest.mark.slow) for name in ("cpu", "cuda-emulated")]

traced_only = pytest.mark.parametrize("target", ["interpreter", *_BUILT], indirect=True)
traced_or_on_gpu = pytest.mark.parametrize(
    "target", ["interpreter", "cuda", *_BUILT], indirect=True
)
