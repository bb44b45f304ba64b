"""FusionDefinition."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from shapefuse import _C
from shapefuse.nvfuser import _active, ops
from shapefuse.nvfuser._caches import FusionCache
from shapefuse.nvfuser._enums import DataType
from shapefuse.nvfuser._executable import Device, choose_device, flattened
from shapefuse.nvfuser._executors import FusionExecutorCache
from shapefuse.nvfuser._fusion import Fusion
from shapefuse.nvfuser._handles import Scalar, TensorView, Vector
from shapefuse.nvfuser._inputs import TensorInput
from shapefuse.nvfuser._inspection import InspectableFusion
from shapefuse.nvfuser._options import check_options
from shapefuse.nvfuser._repro import repro_script
from shapefuse.nvfuser._scheduler import HeuristicParams, Scheduler
from shapefuse.nvfuser._types import out_of_scope
from shapefuse.nvfuser._validation import validated
from shapefuse.nvfuser.pytorch_utils import torch_dtype_to_nvfuser_dtype

_ids = itertools.count()
_MOST_SIGNATURES = 1024


def _gives_strides(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if kwargs.keys() & {"sizes", "strides", "static_sizes"}:
        return True
    second = args[1] if len(args) > 1 else ()
    return isinstance(second, Sequence) and any(type(x) is int for x in second)


class FusionDefinition:
    """A tensor program, defined in a `with` block or in the `definition` method of a subclass."""

    ops = ops
    fec: FusionExecutorCache  # once `execute` has run
    ke: FusionExecutorCache  # once `manual_execute` has

    def __init__(
        self, id: None = None, max_length: int | None = None, use_multidevice_executor: bool = False
    ) -> None:
        """The arguments are the older module's. A definition's length is not limited."""
        if use_multidevice_executor:
            raise out_of_scope("Running on a device mesh", "Use torch.distributed.")
        if id is not None:
            raise _C.ArgumentError("a definition cannot be fetched by id. Define it again.")
        self._defined: InspectableFusion | None = None
        self._id = next(_ids)
        self._repro: str | None = None
        self._by_signature: dict[Any, FusionExecutorCache] = {}
        self.sched = Scheduler(lambda: self.fusion)

    def __enter__(self) -> FusionDefinition:
        vars(self).pop("fec", None)
        vars(self).pop("ke", None)
        self._by_signature = {}
        self._fusion = self._defined = InspectableFusion()
        _active.opened.fusions.append(self._fusion)
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        _active.opened.fusions.pop().close()
        if error_type:
            self._defined = None

    def definition(self) -> None:
        raise NotImplementedError(
            "nothing is defined. Define the program in `with FusionDefinition() as fd:`, or in the "
            "`definition` method of a subclass."
        )

    @property
    def fusion(self) -> InspectableFusion:
        if self._defined is None:
            with self:
                self._fusion.refuses_scheduling = True
                self.definition()
                self._fusion.refuses_scheduling = False
        assert self._defined is not None
        return self._defined

    def id(self) -> int:
        return self._id

    def _is_subclassed(self) -> bool:
        return type(self).definition is not FusionDefinition.definition

    def _function_name(self) -> str:
        return f"nvfuser_fusion_id{self._id}" if self._is_subclassed() else "nvfuser_fusion"

    def __repr__(self) -> str:
        lines = self.fusion.text().splitlines() if self._defined or self._is_subclassed() else []
        body = "".join(f"    {line}\n" for line in lines or ["pass"])
        return f"\ndef {self._function_name()}(fd : FusionDefinition) -> None :\n{body}"

    def _open(self) -> Fusion:
        if not (self._defined and self._defined.is_open):
            raise _C.Error("the definition is finished, or not begun. Add to it in a `with` block.")
        return self._defined

    def define_tensor(self, *args: Any, **kwargs: Any) -> TensorView:
        """`(shape, contiguity=False, dtype=Float, is_cpu=False, stride_order=[])`, or
        `(sizes, strides, dtype=Float, static_sizes=False, is_cpu=False)`."""
        gives_strides = _gives_strides(args, kwargs)
        describe = TensorInput.from_strides if gives_strides else TensorInput.from_shape
        return self._open().add_input(describe(*args, **kwargs))

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> TensorView:
        """An input with the type and layout of this tensor."""
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"from_pytorch takes a tensor, not a {type(tensor).__name__}.")
        if tensor.device.type not in ("cpu", "cuda"):
            raise _C.ArgumentError(f"the tensor is on {tensor.device}. Use the CPU or a CUDA GPU.")
        return self.define_tensor(
            sizes=tensor.shape,
            strides=tensor.stride(),
            dtype=torch_dtype_to_nvfuser_dtype(tensor.dtype),
            static_sizes=static_sizes,
            is_cpu=tensor.is_cpu and not tensor.dim(),
        )

    def define_scalar(self, value: Any = None, dtype: DataType | None = None) -> Scalar:
        """A constant or, without a value, an input."""
        if isinstance(value, DataType) and dtype is None:
            value, dtype = None, value
        return self._open().add_scalar(value, dtype)

    define_constant = define_scalar

    def define_vector(
        self,
        values: int | Sequence[int | Scalar] | None = None,
        dtype: DataType = DataType.Int,
        *,
        size: int | None = None,
    ) -> Vector:
        """So many integer inputs; or the given ints and scalars."""
        given = self._open().own(values if size is None else size)
        if isinstance(given, int):
            if given < 0:
                raise _C.ArgumentError(f"define_vector: the size is {given}. Use 0 or more.")
            return Vector(self.define_scalar(dtype) for _ in range(given))
        if not isinstance(given, list) or not all(isinstance(x, int | Scalar) for x in given):
            raise TypeError(f"define_vector takes a size, or ints and scalars, not {given!r}.")
        return Vector(x if isinstance(x, Scalar) else self.define_scalar(x, dtype) for x in given)

    def add_output(
        self,
        output: TensorView,
        alias_input: TensorView | Sequence[int] | None = None,
        *,
        stride_order: Sequence[int] | None = None,
    ) -> None:
        """Returns a tensor from each run or, with `alias_input`, writes it into that input."""
        if isinstance(alias_input, Sequence):
            alias_input, stride_order = None, alias_input
        if stride_order and min(stride_order) < 0:
            raise _C.ShapeError(f"add_output: stride_order {stride_order} has a negative entry.")
        if stride_order:
            output = self._open().call("stride_order", (output, stride_order), {})
        self._open().add_output(output, alias_input)

    def _run(
        self, inputs: list[Any], device: torch.device, seed: tuple[int, int] | None = None
    ) -> list[torch.Tensor]:
        fec = vars(self).get("fec")
        if fec:
            return fec.run(inputs, device, seed)
        if hasattr(self, "ke"):
            raise AssertionError("this definition runs by its own schedule. Use manual_execute.")
        fusion, cache = self.fusion, FusionCache.get()
        fusion.require_outputs()
        fusion.close()
        fec = cache._find(fusion) or FusionExecutorCache(fusion)
        outputs = fec.run(inputs, device, seed)
        self.fec = cache._keep(fec)
        vars(self).pop("_fusion", None)
        return outputs

    def _run_manually(
        self, inputs: list[Any], device: torch.device, seed: tuple[int, int] | None = None
    ) -> list[torch.Tensor]:
        if hasattr(self, "fec"):
            raise AssertionError("this definition is scheduled automatically. Use execute.")
        self.fusion.require_outputs()
        self.fusion.close()
        calls, ke = self.fusion.schedule().calls, vars(self).get("ke")
        if not ke or ke.calls is not calls:
            ke = FusionExecutorCache(self.fusion, calls)
        outputs = ke.run(inputs, device, seed)
        self.ke = ke
        return outputs

    def _run_as_subclass_says(
        self, inputs: list[Any], device: torch.device, seed: tuple[int, int] | None = None
    ) -> list[torch.Tensor]:
        """Its `schedule` method may look at the inputs, so each new layout asks it again."""
        fusion = self.fusion
        fusion.require_outputs()
        layouts = ((x.shape, x.stride()) for x in inputs if isinstance(x, torch.Tensor))
        signature = (device, *layouts)
        if signature not in self._by_signature:
            fusion.user_schedule, fusion.examples = None, inputs
            try:
                self.schedule()  # type: ignore[attr-defined]
            finally:
                fusion.examples = None
            calls = fusion.schedule().calls
            alike = (each for each in self._by_signature.values() if each.calls == calls)
            executor = next(alike, None) or FusionExecutorCache(fusion, calls)
            if len(self._by_signature) == _MOST_SIGNATURES:
                self._by_signature.clear()
            self._by_signature[signature] = executor
        return self._by_signature[signature].run(inputs, device, seed)

    def execute(
        self,
        inputs: Sequence[Any],
        *,
        device: Device = None,
        save_repro_inputs: bool = False,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
        override_user_schedule: bool = False,
        capture_debug_output: bool = False,
        print_repro: bool = False,
        profile: bool = False,
    ) -> list[torch.Tensor]:
        """Runs the definition where its tensors are, and returns its outputs."""
        if _enable_options or _disable_options:
            check_options(_enable_options, _disable_options)
        if save_repro_inputs:
            self._repro = self.repro_script_for(inputs)
        if print_repro:
            print(self.repro_script_for(inputs))
        flat = flattened(inputs)
        if hasattr(self, "schedule") and not override_user_schedule:
            return self._run_as_subclass_says(flat, choose_device(flat, device))
        return self._run(flat, choose_device(flat, device))

    def manual_execute(
        self, inputs: Sequence[Any], heuristic_params: HeuristicParams | None = None
    ) -> list[torch.Tensor]:
        """Runs the definition by the schedule that it was given."""
        flat = flattened(inputs)
        return self._run_manually(flat, choose_device(flat, None))

    def manual_validate(
        self, inputs: Sequence[Any], reference_outputs: Sequence[torch.Tensor] | None = None
    ) -> list[torch.Tensor]:
        flat = flattened(inputs)
        place = choose_device(flat, None)
        return validated(self.fusion, flat, place, self._run_manually, reference_outputs)

    def validate(
        self,
        inputs: Sequence[Any],
        reference_outputs: Sequence[torch.Tensor] | None = None,
        device: Device = None,
    ) -> list[torch.Tensor]:
        """Runs the definition, and fails unless it agrees with the references, or else with the
        interpreter. Returns its outputs."""
        flat = flattened(inputs)
        place = choose_device(flat, device)
        run = self._run_as_subclass_says if hasattr(self, "schedule") else self._run
        return validated(self.fusion, flat, place, run, reference_outputs)

    def repro_script_for(self, inputs: Sequence[Any] | None = None) -> str:
        """A script that defines this program, and runs it on random inputs like these."""
        self.fusion.require_outputs()
        return repro_script(repr(self).lstrip(), self._function_name(), inputs)

    def last_repro_script(self) -> str:
        if self._repro is None:
            raise AssertionError("no inputs were saved. Call execute with save_repro_inputs=True.")
        return self._repro
