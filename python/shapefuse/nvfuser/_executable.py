"""A definition compiled for one device."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shapefuse import _C, _stats
from shapefuse._builder import Source, dense_strides, parameter
from shapefuse._torch.host import framework
from shapefuse.nvfuser import _types as types
from shapefuse.nvfuser._enums import DataType
from shapefuse.nvfuser._fusion import Fusion
from shapefuse.nvfuser._handles import Val
from shapefuse.nvfuser._inputs import ScalarInput, TensorInput
from shapefuse.nvfuser._items import Item, Lowering
from shapefuse.nvfuser._loops import Call, Replay, kernel_schedule, schedules_tensors
from shapefuse.nvfuser._storage import from_stored, is_native, packed, stored_strides, to_stored

Device = int | str | torch.device | None

CPU = torch.device("cpu")
# PyTorch's CUDA generator counts in words, of which a Philox block has four.
_WORDS_PER_OFFSET = 4
_SEEDS = (1 << 63) - 1
_PLAIN_NUMBERS = (int, float, bool)


def flattened(inputs: Sequence[Any]) -> list[Any]:
    if not isinstance(inputs, list | tuple):
        raise TypeError(f"the inputs must come in a list, not as a {type(inputs).__name__}.")
    flat: list[Any] = []
    for x in inputs:
        if isinstance(x, list | tuple):
            flat += x
        else:
            flat.append(x)
    return flat


def choose_device(inputs: Sequence[Any], device: Device) -> torch.device:
    """The one asked for, or else that of the tensors, or else the GPU if there is one."""
    if device is None:
        for x in inputs:
            if isinstance(x, torch.Tensor):
                if x.is_cuda:
                    return x.device
                device = CPU
        if device is not None or not torch.cuda.is_available():
            return CPU
        device = "cuda"
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cpu":
        return CPU
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise _C.DeviceError(f"there is no device {device} to run on. Name the CPU or a CUDA GPU.")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def draw_seed(device: torch.device, draws: int) -> tuple[int, int]:
    """A seed and an offset from PyTorch's generator, which moves on."""
    if device.type == "cpu":
        return int(torch.randint(_SEEDS, (), device=CPU)), 0
    torch.cuda.init()
    generator = torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    generator.set_offset(offset + _WORDS_PER_OFFSET * draws)
    return _signed(generator.initial_seed()), offset // _WORDS_PER_OFFSET


def _signed(number: int) -> int:
    return number - (1 << 64) if number >= 1 << 63 else number


def check_inputs(fusion: Fusion, inputs: Sequence[Any]) -> None:
    if len(inputs) != len(fusion.declared):
        raise _C.ArgumentError(
            f"the definition has {len(fusion.declared)} inputs, but {len(inputs)} were given. Pass "
            "one for each, in the order in which they were defined."
        )
    for position, (_, described) in enumerate(fusion.declared):
        described.check(position, inputs[position])


def _output(lowering: Lowering, item: Item) -> Source:
    """What only rearranges an input is a view of it, unless the input is about to change."""
    if item.window and item.window.position not in lowering.updated_positions:
        base = lowering.inputs[item.window.position]
        return lowering.output_view(base, item.shape, item.window.strides, 0)
    strides = item.strides
    if strides is None and types.is_complex(item.dtype):
        strides = dense_strides(item.shape)
    stored = None if strides is None else stored_strides(item.dtype, strides)
    return lowering.output(packed(item), stored)


def add_outputs(fusion: Fusion, lowering: Lowering, items: Mapping[Val, Item]) -> list[Source]:
    """Declares the updates and the outputs. Returns where each returned tensor is found."""
    positions = {val: position for position, val in enumerate(fusion.inputs())}
    places = {id(items[val]): position for val, position in positions.items()}
    sources = {val: parameter(position) for val, position in positions.items()}
    writes = list(lowering.write_backs.items())
    for tensor, alias in fusion.returned:
        if alias is not None:
            writes.append((items[alias], lowering.cast(items[tensor], alias.dtype())))
            if tensor.dtype() is alias.dtype():
                sources.setdefault(tensor, sources[alias])
    for target, new in writes:
        if places.get(id(target)) not in lowering.inputs:
            raise _C.ArgumentError("only an input on the definition's device can be updated.")
        lowering.updated_positions.add(places[id(target)])
        lowering.update(lowering.inputs[places[id(target)]], packed(new))
    for tensor, alias in fusion.returned:
        if alias is None and tensor not in sources:
            sources[tensor] = _output(lowering, items[tensor])
    return [sources[tensor] for tensor, alias in fusion.returned if alias is None]


class Executable:
    """A definition compiled for one device, and for the inputs that broadcast as `examples` do."""

    def __init__(
        self,
        fusion: Fusion,
        device: torch.device,
        examples: Sequence[Any],
        calls: Sequence[Call] | None = None,
        *,
        on_interpreter: bool = False,
    ) -> None:
        check_inputs(fusion, examples)
        self._fusion, self._device = fusion, device
        lowering = Lowering(is_dry=False, on_gpu=device.type == "cuda", parameters=len(examples))
        options: dict[str, Any] = {"reference": True} if on_interpreter else {}
        if calls is None or not schedules_tensors(calls):
            returns = add_outputs(fusion, lowering, fusion.lower(lowering, examples))
            if calls is not None:
                options["schedule"] = kernel_schedule(lowering, calls)
        else:
            replay = Replay(fusion, lowering, examples)
            replay.complete(calls)
            returns = add_outputs(fusion, lowering, replay.items)
            for output in fusion.outputs():
                lowering.align_reductions_with(replay.items[output].shape)
            options["schedule"] = replay.schedule
        self.program = lowering.compile(framework(device), lowering.parameters, returns, options)
        self.draws, self.updated = lowering.draws, frozenset(lowering.updated_positions)
        sizes = (size if isinstance(size, int) else size.hint for size in lowering.summed_counts)
        self.longest_sum = max((size or 1 for size in sizes), default=1)
        self._library_calls = lowering.library_calls

        inputs = list(enumerate(described for _, described in fusion.declared))
        self._input_count = len(inputs)
        self._scalars = [place for place, each in inputs if isinstance(each, ScalarInput)]
        self._converted = [
            (place, each)
            for place, each in inputs
            if not is_native(each.dtype)
            or (isinstance(each, TensorInput) and each.is_passed_as_number(lowering.on_gpu))
        ]
        dtypes = (tensor.dtype() for tensor, alias in fusion.returned if alias is None)
        self._restored = [(place, t) for place, t in enumerate(dtypes) if not is_native(t)]

    def count(self) -> None:
        """Enters it in `sf.stats`."""
        _stats.traces["nvfuser"] += 1
        _stats.library_calls.update(self._library_calls)

    def arguments(self, inputs: list[Any], seed: tuple[int, int] | None = None) -> list[Any]:
        """What the program takes. It checks the ordinary tensors itself."""
        if len(inputs) != self._input_count:
            check_inputs(self._fusion, inputs)
        for place in self._scalars:
            if type(inputs[place]) not in _PLAIN_NUMBERS:
                self._fusion.declared[place][1].check(place, inputs[place])
        if not (self._converted or self.draws):
            return inputs
        arguments = list(inputs)
        for place, described in self._converted:
            given = inputs[place]
            described.check(place, given)
            if isinstance(described, TensorInput):
                arguments[place] = self._stored(place, described, given)
            elif described.dtype is DataType.UInt64:
                arguments[place] = _signed(given)
            else:
                arguments[place] = float(given.real)
                arguments.append(float(given.imag))
        return [*arguments, *self._generator_state(seed)] if self.draws else arguments

    def _generator_state(self, given: tuple[int, int] | None) -> tuple[int, torch.Tensor, int]:
        """The seed, a tensor that kernels add to it, and the offset. A CUDA graph would replay the
        same numbers, so there the seed is drawn on the device, anew in each replay."""
        if not given and self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return 0, torch.randint(_SEEDS, (), device=self._device), 0
        seed, offset = given or draw_seed(self._device, self.draws)
        return seed, self._zero, offset

    @functools.cached_property
    def _zero(self) -> torch.Tensor:
        return torch.tensor(0, device=self._device)

    def _stored(self, place: int, described: TensorInput, given: torch.Tensor) -> torch.Tensor:
        if given.is_conj() and place in self.updated:
            raise _C.ArgumentError(
                f"input {place} is updated in place, but is a lazy conjugate. Call resolve_conj()."
            )
        if described.is_cpu and given.is_complex() and place not in self.updated:
            given = given.to(self._device)
        return to_stored(given)

    def run(self, inputs: list[Any], seed: tuple[int, int] | None = None) -> list[torch.Tensor]:
        outputs = list(self.program(*self.arguments(inputs, seed)))
        for place, dtype in self._restored:
            outputs[place] = from_stored(outputs[place], dtype)
        return outputs
