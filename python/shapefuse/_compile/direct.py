"""Compiling without Dynamo, which takes seconds in every process, where `sf.jit` does the same."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from shapefuse._jit.call import Call, Traced
from shapefuse._jit.core.state import HasEffects
from shapefuse._jit.function import Function
from shapefuse._torch.artifacts import adopt_loaded_kernels


class _Refused(Exception):
    pass


class Direct(Function):
    """Once a call is refused, `otherwise` serves every call that no earlier trace does."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Mapping[str, Any],
        otherwise: Callable[..., Any],
        refuses_effects: bool,
    ) -> None:
        super().__init__(function, options)
        self._otherwise, self._was_refused = otherwise, False
        self._make_call = functools.partial(Call, function, refuses_effects=refuses_effects)

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
        adopt_loaded_kernels()
        try:
            return super()._trace(args, kwargs)
        except (Exception, HasEffects) as error:  # if it is the program's, it will be raised again
            raise _Refused from error

    def precompiles(self, /, *args: Any, **kwargs: Any) -> bool:
        with contextlib.suppress(_Refused):
            if not self._was_refused:
                self.precompile(*args, **kwargs)
                return True
        return False

    def _trace_and_run(self, /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(_Refused):
            if not self._was_refused:
                return super()._trace_and_run(*args, **kwargs)
        result = self._otherwise(*args, **kwargs)
        self._was_refused = True  # and not for arguments that were wrong
        return result
