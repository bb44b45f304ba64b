"""A `torch.autograd.Function` under torch.compile. No backward here is the true derivative."""

import pytest
import torch
from against_eager import assert_same, compiled, fresh_compiler, with_gradients  # noqa: F401

pytestmark = pytest.mark.parametrize("target", ["interpreter"], indirect=True)

CAPTURED = torch.ones(4, requires_grad=True)


class Product(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, y):
        return x * y

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, g):
        return g * 3, g * 5


class WritesItsResult(Product):
    @staticmethod
    def forward(x, y):
        return (x * y).to(x.dtype).add_(1).contiguous()


class PassesOn(Product):
    @staticmethod
    def forward(x, y):
        return x.view_as(x)


class Captures(Product):
    @staticmethod
    def forward(x, y):
        return x * y * CAPTURED


class HasItsOwnBatching(Product):
    generate_vmap_rule = False

    @staticmethod
    def vmap(info, axes, x, y):
        return x + y, 0


class Dirty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, g):
        return g * 5


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, kind):
        first, second = x * 2, x * 3
        if kind == "lazy":
            ctx.set_materialize_grads(False)
        if kind == "marked":
            ctx.mark_non_differentiable(first)
        return 1, first, first if kind == "same" else second

    @staticmethod
    def backward(ctx, _, g, h):
        return g * 7 if h is None else g + h * 9, None


def through_a_view_of_a_written_tensor(x, y):
    whole = torch.zeros_like(x)
    row = whole[0]
    whole.copy_(x)
    return Product.apply(row, y[0].detach())


def written_and_used_again(x, y):
    z = x * 1
    Dirty.apply(z)
    return z * y


def beside_its_base(x, y):
    features = x * 2
    return features, PassesOn.apply(features, y)


def gradient(x, y):
    return torch.func.grad(lambda a: Product.apply(a, y.detach()).sum())(x.detach())


IN_ONE_GRAPH = {
    "one tensor twice": lambda x, y: Product.apply(x, x) * y,
    "a result that is written": lambda x, y: WritesItsResult.apply(x, y),
    "a view of a written tensor": through_a_view_of_a_written_tensor,
    "a view of an input": lambda x, y: PassesOn.apply(x, y).chunk(2),
    "a view beside its base": beside_its_base,
    "func.grad": gradient,
}
WITH_A_BREAK = {
    "mark_dirty": written_and_used_again,
    "an unused result": lambda x, y: Pair.apply(x, "lazy")[1] * y,
    "a marked result": lambda x, y: Pair.apply(x, "marked")[1:],
    "one result twice": lambda x, y: Pair.apply(x, "same")[1] * y,
    "a captured weight": lambda x, y: Captures.apply(x.detach(), y.detach()),
    "vmap": lambda x, y: torch.vmap(lambda a, b: Product.apply(a, b))(x, y),
    "a rule for vmap": lambda x, y: torch.vmap(lambda a: HasItsOwnBatching.apply(a, a))(x.detach()),
}


@pytest.mark.parametrize("name", [*IN_ONE_GRAPH, *WITH_A_BREAK])
def test_gradients_are_eagers(name, target):
    fn = (IN_ONE_GRAPH | WITH_A_BREAK)[name]
    fast = torch.compile(fn, backend="shapefuse", dynamic=True, fullgraph=name in IN_ONE_GRAPH)
    tensors = [torch.randn(3, 4, requires_grad=True) for _ in range(2)]
    assert_same(with_gradients(fast, tensors), with_gradients(fn, tensors))


def test_a_write_to_an_input_is_refused_where_no_break_is_allowed(target):
    x = torch.randn(3, requires_grad=True)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="mark_dirty"):
        compiled(written_and_used_again)(x, x)


def test_a_view_through_a_function_shares_its_memory(target):
    x = torch.randn(3, requires_grad=True)
    features, view = compiled(beside_its_base)(x, x)
    assert view.data_ptr() == features.data_ptr()
