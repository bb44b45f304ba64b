"""From one functional ATen graph to a program."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.node import map_aggregate
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from shapefuse import _stats
from shapefuse._builder import Size, Source, Value, parameter
from shapefuse._dtypes import FLOAT64
from shapefuse._operators import LIBRARY_CALLS, Unsupported, find_lowering, views
from shapefuse._operators.axes import wrap_axis
from shapefuse._operators.products import PRODUCTS
from shapefuse._torch.boundary import Boundary, Boxed, Foreign
from shapefuse._torch.calls import is_note_operand
from shapefuse._torch.complex_graphs import OnPairs
from shapefuse._torch.handover import Handover, count_fallback, operator_name
from shapefuse._torch.host import OUR_DTYPES, Place, framework, new_builder
from shapefuse._torch.sizes import SYMBOLIC, Sizes, Untranslatable, expression, is_ragged
from shapefuse._torch.storage import Node, Storage, leaves, root, traced
from shapefuse._torch.traced_products import lower_product
from shapefuse._torch.training.partition import FIRST_SAVED, new_seed, with_seed
from shapefuse._torch.training.saved import private_copy

aten = torch.ops.aten

# In the `meta` of a forward graph's input: it is a parameter or buffer, whose flags the tracer
# guards.
IS_STATE = "shapefuse_is_state"
_CPU = torch.device("cpu")
# PyTorch has put what these say into its ranges, or into its guards.
_ALREADY_KNOWN = {
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
    aten._assert_tensor_metadata.default,
}
_ASSERT, _PYTORCHS_REASON = aten._assert_scalar.default, "Runtime assertion failed"
_ON_MEMORY = {aten.copy_.default, aten.as_strided.default, aten.as_strided_scatter.default}


class _InPython(PythonReferenceAnalysis):
    int_truediv = staticmethod(operator.truediv)  # PyTorch's returns a number of SymPy's


class GraphLowering:
    """Gives each node a Value, a Foreign, a constant, or a list of them. Symbolic numbers get
    none: they are translated from their traced expression where they are used."""

    def __init__(
        self, module: GraphModule, options: Mapping[str, Any], deterministic: bool
    ) -> None:
        self.module, self.options = module, options
        self.nodes: list[Node] = list(module.graph.nodes)
        self.parameters = {
            n: i for i, n in enumerate(n for n in self.nodes if n.op == "placeholder")
        }
        everything = [leaf for node in self.nodes for leaf in leaves(traced(node))]
        tensors = [x for x in everything if isinstance(x, torch.Tensor)]
        device = next((x.device for x in tensors if x.device.type == "cuda"), _CPU)
        shape_envs = [x.node.shape_env for x in everything if isinstance(x, SYMBOLIC)]
        shape_envs += [x.fake_mode.shape_env for x in tensors[:1] if hasattr(x, "fake_mode")]

        self.place, self.builder = Place(device), new_builder(device)
        self.builder.deterministic |= deterministic
        self.builder.allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        self.sizes = Sizes(self.builder, next(iter(shape_envs), None))
        self.values: dict[Node, Any] = {}
        self.storage = Storage(self.builder, self.sizes, self.values)
        self.boundary = Boundary(len(self.parameters))
        self.handover = Handover(self.storage, self.boundary, self.place, self.parameters)
        self._scalar_inputs: dict[Node, Value] = {}
        self._first_saved = module.meta.get(FIRST_SAVED, sys.maxsize)
        saved = self.nodes[-1].args[0][self._first_saved :]
        self._unpadded = set(saved) if options.get("pad_outputs") else set()
        self._on_host = self._scalars_needed_on_host()

    def compile(self) -> Boxed:
        asserts = self.module.graph.find_nodes(op="call_function", target=_ASSERT)
        for condition, message in (node.args for node in asserts):
            if isinstance(condition, torch.fx.Node) and not message.startswith(_PYTORCHS_REASON):
                self.sizes.reasons[expression(traced(condition))] = message
        self._declare_inputs()
        for node in self.nodes:
            if node.op == "get_attr":
                self.values[node] = self._constant(node)
            elif node.op == "call_function":
                self.values[node] = self._lower(node)
        self.sizes.assume_checks()
        results = self.nodes[-1].args[0]
        sources: dict[Node, Source] = {}
        returns = [self._output(i, result, sources) for i, result in enumerate(results)]
        self._share_versions(results)
        count = len(self.parameters) + len(self.boundary.derived)
        program = self.builder.compile(framework(self.place.device), count, returns, self.options)
        for name in self.handover.names:
            if name.startswith(LIBRARY_CALLS):
                _stats.library_calls[name] += 1
            else:
                count_fallback(name)
        return self.boundary.wrap(program)

    # Which tensors kernels can hold

    def _scalars_needed_on_host(self) -> set[Node]:
        """Computing these in a kernel would mean waiting for it, to copy them back."""
        needed: set[Node] = set()
        for node in reversed(self.nodes if self.place.device != _CPU else []):
            if node.target is aten.scalar_tensor.default and set(node.users) == {self.nodes[-1]}:
                continue  # a number that is returned: it has to be waited for in any case
            if any(map(self.place.is_host_scalar, leaves(traced(node)))) and any(
                user in needed
                or (user.target is not operator.getitem and not find_lowering(str(user.target)))
                for user in node.users
            ):
                needed.add(node)
        return needed

    def _fits_a_kernel(self, node: Node) -> bool:
        return node not in self._on_host and all(
            not isinstance(x, torch.Tensor) or self.place.holds(x) or self.place.is_host_scalar(x)
            for each in (node, *node.all_input_nodes)
            for x in leaves(traced(each))
        )

    # Inputs

    def _declare_inputs(self) -> None:
        numbers = []
        for node in self.parameters:
            x = traced(node)
            if self.place.holds(x) and not any(is_note_operand(user, node) for user in node.users):
                self.values[node] = None
                numbers += [*x.shape, *(() if x.is_neg() else x.stride())]
            elif isinstance(x, torch.SymInt | torch.SymBool) and not is_ragged(x):
                numbers.append(x)
        symbolic = [x for x in numbers if not isinstance(x, int) and self.sizes.is_open(x)]
        for x in sorted(symbolic, key=lambda x: len(expression(x).args)):  # bare symbols first
            self.sizes.declare(x)
        self.sizes.from_arguments = self._evaluate_on_host
        for node, position in self.parameters.items():
            self._offer_metadata(node, position)
            x, source = traced(node), parameter(position)
            if node in self.values:
                self.values[node] = self._tensor_input(node, position)
            elif isinstance(x, torch.SymFloat):
                self.sizes.equate(x, self.builder.scalar_input(source, node.name, FLOAT64))
            elif isinstance(x, SYMBOLIC) and not is_ragged(x):
                self.builder.size_input(source, node.name, self.sizes.of(x))
            elif type(x) in (int, float, bool):
                self.values[node] = x
        self.builder.updated = {
            self.values[node.args[0]].id
            for node in self.nodes
            if node.target is aten.copy_.default and self.values.get(node.args[0]) is not None
        }
        self.sizes.assume_guards()
        self.sizes.assume_checks()

    def _tensor_input(self, node: Node, position: int) -> Value:
        x = traced(node)
        strides = None if x.is_neg() else self.storage.strides(node)  # a negated one is copied
        if strides is not None:
            offset = functools.partial(self._read_from_argument, position, "storage_offset")
            self.storage.add_input(node, functools.cache(offset))
        shape = self.sizes.of_each(x.shape)
        dtype = OUR_DTYPES[x.dtype]
        value = self.builder.input(parameter(position), node.name, dtype, shape, strides)
        if node.meta.get(IS_STATE) and not x.is_neg():
            self.builder.assume_not_negated(value)
        return value

    def _offer_metadata(self, node: Node, position: int) -> None:
        x = traced(node)
        if not isinstance(x, torch.Tensor) or x.layout is not torch.strided:
            return
        numbers: list[Any] = [(x.storage_offset(), ("storage_offset",))]
        if node not in self.values:
            numbers += [(size, ("size", axis)) for axis, size in enumerate(x.shape)]
        for number, call in numbers:
            if self.sizes.is_open(number):
                read = functools.partial(self._read_from_argument, position, *call)
                self.sizes.on_demand[expression(number)] = read

    def _read_from_argument(self, position: int, method: str, *args: int) -> Size:
        read = operator.methodcaller(method, *args)
        return self._derived(method, lambda arguments: read(arguments[position]), least=0)

    def _derived(self, name: str, read: Callable[[list[Any]], int], least: int | None) -> Size:
        size = self.builder.env.symbol(min=least)
        self.builder.size_input(parameter(self.boundary.derive(read)), name, size)
        return size

    def _evaluate_on_host(self, e: Any) -> Size | None:
        """A size such as int(1.7 * n), which Python computes from the arguments before the run."""
        places = {
            expression(traced(node)): position
            for node, position in self.parameters.items()
            if isinstance(traced(node), torch.SymInt)
        }
        if not e.free_symbols <= places.keys():
            return None
        symbols = {symbol: places[symbol] for symbol in e.free_symbols}

        @functools.lru_cache(maxsize=1024)
        def evaluate(*values: int) -> int:
            known = dict(zip(symbols, values, strict=True))
            return int(sympy_interp(_InPython, known, e))  # type: ignore[arg-type]

        def read(arguments: list[Any]) -> int:
            return evaluate(*[arguments[position] for position in symbols.values()])

        return self._derived("computed_size", read, least=None)

    def _constant(self, node: Node) -> Any:
        x = operator.attrgetter(str(node.target))(self.module)
        if not self.place.holds(x):
            return x
        dtype = OUR_DTYPES[x.dtype]
        if x.numel() == 1:
            return self.builder.full(x.shape, x.item(), dtype)
        return self.builder.input(self.builder.capture(x), node.name, dtype, x.shape, x.stride())

    # Operators with a lowering

    def _operand(self, given: Any) -> Any:
        if isinstance(given, torch.dtype):
            if given not in OUR_DTYPES:
                raise Unsupported
            return OUR_DTYPES[given]
        if isinstance(given, complex):
            raise Unsupported
        if not isinstance(given, torch.fx.Node):
            return self.sizes.operand(given) if isinstance(given, SYMBOLIC) else given
        x, held = traced(given), self.values.get(given)
        if isinstance(x, SYMBOLIC):
            return self.sizes.operand(x)
        if isinstance(held, Value) or not isinstance(x, torch.Tensor):
            return held
        if not self.place.is_host_scalar(x):
            raise Unsupported
        if given not in self._scalar_inputs:
            self._scalar_inputs[given] = self._host_scalar(given, held)
        return self._scalar_inputs[given]

    def _host_scalar(self, node: Node, held: Any) -> Value:
        dtype = OUR_DTYPES[traced(node).dtype]
        if node in self.parameters:
            return self.builder.scalar_input(parameter(self.parameters[node]), node.name, dtype)
        if isinstance(held, torch.Tensor):
            return self.builder.constant(held.item(), dtype)
        return self.handover.upload(node)

    def _lower(self, node: Node) -> Any:
        op, x = node.target, traced(node)
        if op is operator.getitem and isinstance(self.values.get(node.args[0]), list | tuple):
            return self._element(node)
        binds = node.meta.get("unbacked_bindings") or op is aten._local_scalar_dense.default
        if isinstance(x, (*SYMBOLIC, int, float)) and not binds:
            return None if isinstance(x, SYMBOLIC) else x
        if op in _ALREADY_KNOWN:
            return None
        if op is _ASSERT:
            condition, message = node.args
            holds = traced(condition) if isinstance(condition, torch.fx.Node) else condition
            return self.builder.check(self.sizes.of(holds), str(message))
        if op is new_seed:
            return self.builder.next_seed()
        if op is private_copy and isinstance(self.values.get(node.args[0]), Value):
            return self.values[node.args[0]]
        if op is with_seed:
            return self._seeded(node)
        if "val" not in node.meta and node.users:
            raise Untranslatable(f"{op} was traced without a result")
        if operator_name(op) in PRODUCTS and not isinstance(op, OnPairs):
            with contextlib.suppress(Unsupported):
                return lower_product(node, self.storage, self.place, self._conform)
        if self._fits_a_kernel(node):
            with contextlib.suppress(Unsupported):
                return self._in_kernels(node)
        return self.handover.call(node)

    def _seeded(self, node: Node) -> Any:
        (seed, op, *args), kwargs = map_aggregate((node.args, node.kwargs), self._operand)
        lowering = find_lowering(str(op))
        assert lowering is not None
        with self.builder.seeds_from(seed):
            return self._conform(lowering(self.builder, *args, **kwargs), traced(node))

    def _element(self, node: Node) -> Any:
        whole, position = node.args
        held = self.values[whole][position]
        if self.storage.base(whole) is not whole:
            self.storage.add_view(node, whole.args[0])
        elif self.storage.is_in_memory(whole):
            self.storage.add_call_result(node)
        return held

    def _in_kernels(self, node: Node) -> Any:
        op = node.target
        lowering = op.lower if isinstance(op, OnPairs) else find_lowering(operator_name(op))
        if not lowering and op not in _ON_MEMORY:
            raise Unsupported
        args, kwargs = map_aggregate((node.args, node.kwargs), self._operand)
        if op is aten.copy_.default:
            return self._update(node, args[1])
        if op is aten.as_strided.default:
            return self.storage.as_strided(node, node.args[0], *args[1:], **kwargs)
        if lowering is None:
            return self.storage.as_strided_scatter(node.args[0], *args[1:], **kwargs)
        result = lowering(self.builder, *args, **kwargs)
        if op is aten.slice.Tensor:
            result = self._as_traced_slice(traced(node), result, *args)
        if op in (aten.slice.Tensor, aten.select.int):
            self._bind_offset(node, *args)
        is_view = (op.is_view or op is aten._unsafe_view.default) and op is not aten.view.dtype
        if is_view and isinstance(self.values.get(node.args[0]), Value):
            self.storage.add_view(node, node.args[0])
        return self._conform(result, traced(node))

    def _as_traced_slice(
        self, fake: Any, ours: Value, x: Value, dim: int = 0, start: Size = None, *end_step: Size
    ) -> Value:
        """PyTorch's guards have settled the clamping, which leaves a simpler length than ours."""
        axis = wrap_axis(dim, x.rank)
        if self.sizes.is_open(fake.shape[axis]):
            return ours
        length = self.sizes.of(fake.shape[axis])
        if _is_same(length, ours.shape[axis]):
            return ours
        self.sizes.equate(fake.shape[axis], ours.shape[axis])
        step = end_step[1] if len(end_step) > 1 else 1
        return x.narrow(axis, views.slice_start(start, x.shape[axis]), length, step)

    def _bind_offset(
        self, node: Node, x: Value, dim: int = 0, start: Size = None, *_: Size
    ) -> None:
        """A view that starts at a place from data is traced with a new symbol for its offset."""
        offset, of = traced(node).storage_offset(), traced(node.args[0])
        if not self.sizes.is_open(offset) or not expression(offset).is_Symbol:
            return
        if expression(offset) != expression(of.storage_offset()):
            axis = wrap_axis(dim, x.rank)
            steps = views.slice_start(start, x.shape[axis]) * self.sizes.of(of.stride(axis))
            self.sizes.equate(offset, self.sizes.of(of.storage_offset()) + steps)

    def _update(self, node: Node, x: Value) -> Value:
        target = self.values.get(node.args[0])
        if node.args[0] not in self.parameters or not isinstance(target, Value):
            raise Unsupported
        x = x.to(target.dtype).expand(target.shape)
        self.builder.update(target, x)
        return x

    def _conform(self, ours: Any, fake: Any) -> Any:
        """Ties our sizes to the traced ones. Dtypes differ where eager's depend on the device."""
        if isinstance(fake, list | tuple):
            return [self._conform(*pair) for pair in zip(ours, fake, strict=True)]
        if isinstance(fake, SYMBOLIC):
            self.sizes.equate(fake, ours)
        if ours is None or not isinstance(fake, torch.Tensor):
            return fake if isinstance(fake, int | float) else None
        if ours.rank != fake.dim():
            ours = ours.reshape(self.sizes.of_each(fake.shape))
        for theirs, size in zip(fake.shape, ours.shape, strict=True):
            if self.sizes.is_open(theirs) or not _is_same(self.sizes.of(theirs), size):
                self.sizes.equate(theirs, size)
        return ours.to(OUR_DTYPES[fake.dtype])

    # Outputs

    def _output(self, position: int, node: Any, sources: dict[Node, Source]) -> Source:
        if not isinstance(node, torch.fx.Node):
            return self.builder.capture(node)
        if node.target is aten.copy_.default:
            node = node.args[0]
        if node in self.parameters:
            return parameter(self.parameters[node])
        x, held, finishes = traced(node), self.values[node], self.boundary.finishes
        if isinstance(x, torch.SymFloat):
            finishes[position] = lambda made, _: made.item()
            return self.builder.output(self.builder.constant(self.sizes.operand(x), FLOAT64))
        if isinstance(x, torch.SymBool):
            finishes[position] = lambda made, _: bool(made)
        if isinstance(x, SYMBOLIC):
            return self.builder.output_size(self.sizes.of(x))
        if isinstance(held, Foreign):
            finishes[position] = lambda _, slots: slots[held.slot]
        if not isinstance(held, Value):
            return self.builder.capture(held)
        if self.place.is_host_scalar(x):
            finishes[position] = lambda made, _: made.cpu()
        if node.target is private_copy and self.values.get(node.args[0]) is held:
            return self.storage.output_copy(node.args[0])
        if node not in sources:
            sources[node] = self.storage.output(node, node in self._unpadded)
        return sources[node]

    def _share_versions(self, results: list[Any]) -> None:
        """Among results in one memory, and between an input and its saved views. PyTorch itself
        remakes the views of inputs that the caller gets."""
        firsts, aliases = dict[Node, int](), self.boundary.aliases
        for position, node in enumerate(results):
            if not isinstance(node, torch.fx.Node) or not isinstance(traced(node), torch.Tensor):
                continue
            base = root(node)
            if base not in self.parameters:
                first = firsts.setdefault(base, position)
                if first < self._first_saved and results[first] is not node:
                    aliases[position] = first
            elif position >= self._first_saved and node is not base:
                aliases[position] = self.boundary.load(self.parameters[base])


def _is_same(a: Size, b: Size) -> bool:
    return type(a) is type(b) and (a == b if isinstance(a, int) else a.is_same(b))
