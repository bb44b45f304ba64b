"""OpInfo samples as plain Python functions, ordered so that the first few differ most."""

import copy
import functools
import itertools
import math
import random

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from shapefuse._operators import LIBRARY_CALLS, find_lowering
from shapefuse._torch.decompositions import decompositions

_MOST_SAMPLES = 100
_MOST_ELEMENTS = 20_000


@functools.cache
def operators():
    """By name. The import is slow, and would freeze the flags in torch.backends for other tests."""
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal import common_methods_invocations as database
    # No tracer can follow the seeding that is wrapped round random operators.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {op.full_name: op for op in database.op_db if not op.name.startswith("jiterator")}


class _Source(str):
    __repr__ = str.__str__


def _is_number(x):
    return type(x) in (int, float)


class Call:
    """`function` takes the sample's tensors, and its numbers if asked. Other arguments are written
    into its source, so that a tracer meets the call as a user would have made it."""

    def __init__(self, operator, args, kwargs, takes_numbers=False):
        leaves, structure = tree_flatten((list(args), kwargs))
        self._scope, self.arguments = {"operator": operator}, []
        args, kwargs = tree_unflatten([self._spell(x, takes_numbers) for x in leaves], structure)
        spelt = ", ".join([*map(repr, args), *(f"{key}={x!r}" for key, x in kwargs.items())])
        parameters = ", ".join(f"a{i}" for i in range(len(self.arguments)))
        self.source = f"lambda {parameters}: operator({spelt})"
        self.function = eval(self.source, self._scope)

    def _spell(self, x, takes_numbers):
        if torch.is_tensor(x) or (takes_numbers and _is_number(x)):
            self.arguments.append(x.detach() if torch.is_tensor(x) else x)
            if torch.is_tensor(x):
                self.arguments[-1].requires_grad_(x.requires_grad)
            return _Source(f"a{len(self.arguments) - 1}")
        if type(x) is float and not math.isfinite(x):
            return _Source(f"float('{x}')")
        if x is None or type(x) in (bool, int, float, str):
            return x
        name = f"constant{len(self._scope)}"
        self._scope[name] = x
        return _Source(name)


def call_of(op, sample, **options):
    return Call(op.op, (sample.input, *sample.args), sample.kwargs, **options)


def copied(arguments):
    """With the same strides, offsets and sharing of memory."""
    return copy.deepcopy(arguments)


def tensors_in(held):
    return [x for x in tree_leaves(held) if torch.is_tensor(x)]


def describe(x):
    if not torch.is_tensor(x):
        return repr(x)
    return f"{str(x.dtype)[6:]}{list(x.shape)}" + ("" if x.is_contiguous() else f"@{x.stride()}")


def _form(x):
    if torch.is_tensor(x):
        return x.dtype, min(x.dim(), 2), x.numel() == 0
    if _is_number(x):
        return type(x), (x > 0) - (x < 0), x == 1, math.isfinite(x)
    return type(x) if isinstance(x, list | tuple) or callable(x) else repr(x)


def _forms(sample):
    given = {**dict(enumerate((sample.input, *sample.args))), **sample.kwargs}
    return {(key, _form(leaf)) for key, x in given.items() for leaf in (x, *tree_leaves(x))}


def by_form(samples, seed):
    """Each next sample is the one whose arguments have the most forms not yet seen."""
    waiting = [(sample, _forms(sample)) for sample in samples]
    random.Random(seed).shuffle(waiting)
    seen = set()
    while waiting:
        sample, forms = waiting.pop(
            max(range(len(waiting)), key=lambda i: len(waiting[i][1] - seen))
        )
        seen |= forms
        yield sample


def is_plain(sample):
    tensors = tensors_in((sample.input, sample.args, sample.kwargs))
    return all(x.layout is torch.strided and x.numel() <= _MOST_ELEMENTS for x in tensors)


def samples_of(op, dtype, device):
    differentiates = op.supports_autograd and dtype is torch.float32
    made = op.sample_inputs_func(op, device, dtype, differentiates)
    return list(filter(is_plain, itertools.islice(made, _MOST_SAMPLES)))


class Recorder(TorchDispatchMode):
    """Notes the ATen operators that a call reaches."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.add(op)
        return op(*args, **(kwargs or {}))

    def is_random(self):
        return any(torch.Tag.nondeterministic_seeded in op.tags for op in self.seen)

    def is_ours(self):
        return all(map(_is_ours, self.seen))


class StableTies(TorchDispatchMode):
    """Eager's sorts may give equal elements in any order. This gives them the one that is ours."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        made = op(*args, **(kwargs or {}))
        if op.overloadpacket in (torch.ops.aten.topk, torch.ops.aten.sort) and args[0].dim():
            given = {each.name: each.default_value for each in op._schema.arguments}
            given |= dict(zip(given, args, strict=False)) | (kwargs or {})
            dim, descending = given["dim"], given.get("largest", given.get("descending"))
            places = args[0].argsort(dim=dim, descending=descending, stable=True)
            made[1].copy_(places.narrow(dim, 0, made[1].shape[dim]))
        return made


def _is_ours(op):
    """An operator that works in place is compiled as its pure twin."""
    name = str(op).replace("_.", ".")
    known = find_lowering(str(op)) or find_lowering(name) or op in decompositions()
    return (known or "as_strided" in name) and not name.startswith(LIBRARY_CALLS)
