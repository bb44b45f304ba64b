"""Reductions of a product's results, and sums that share a pass with their maximum."""

import pytest
import torch

import shapefuse as sf


def product(a, b):
    return (a[:, None, :] * b[None]).sum(-1)


def statistics(a, b):
    scores = product(a, b) / 8
    return scores.amax(-1), scores.argmin(-1), scores.logsumexp(-1), scores.var(-1, correction=0)


def operands(rows, columns, depth, device, transposed=False):
    """Small integers, whose products are exact."""
    generator = torch.Generator().manual_seed(0)
    made = [torch.randint(-3, 4, (n, depth), generator=generator).float() for n in (rows, columns)]
    return [(x.T.contiguous().T if transposed else x).to(device) for x in made]


def compare(function, *args):
    compiled = sf.jit(function)
    expected = function(*(x.double() for x in args))
    torch.testing.assert_close(compiled(*args), expected, check_dtype=False, rtol=2e-5, atol=1e-4)
    return compiled.explain(*args)


def check_statistics(device, rows, columns, depth, transposed=False):
    report = compare(statistics, *operands(rows, columns, depth, device, transposed))
    assert len(report.steps) == 1
    assert all(kernel.name.startswith("nested") for kernel in report.kernels)


@pytest.mark.parametrize("shape", [(33, 150, 24), (3, 2, 40001)], ids=str)
def test_a_product_and_its_reductions_are_one_kernel(device, shape):
    check_statistics(device, *shape)


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
@pytest.mark.parametrize("transposed", [False, True])
def test_the_classes_of_a_whole_gpu(target, transposed):
    shapes = [
        (5, 301, 3),
        (3000, 5, 3),
        (700, 6, 33),
        (1, 30001, 16),
        (7, 40, 9000),
        (40, 30, 50000),
    ]
    for shape in [*shapes, (20000, 70, 64), (2000, 301, 45)]:
        check_statistics("cuda", *shape, transposed)


def test_the_product_is_never_stored(target, device):
    report = compare(lambda a, b: product(a, b).amax(-1), *operands(64, 48, 16, device))
    (kernel,) = report.kernels
    assert kernel.bytes_written == 64 * 4


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a * b[0]).sum(-1).amax(-1),
        lambda a, b: product(a, b).softmax(-1),
        lambda a, b: ((scores := product(a, b)).amax(-1), scores),
    ],
    ids=["bound by memory", "needed again", "returned"],
)
def test_nothing_is_nested_where_that_spares_no_store(target, function):
    report = compare(function, *operands(9, 20, 16, "cpu"))
    assert not any(kernel.name.startswith("nested") for kernel in report.kernels)


def expectation(x, v):
    return (x.softmax(-1) * v).sum(-1), x.logsumexp(-1)


@pytest.mark.parametrize("target", ["cuda-emulated", "cuda"], indirect=True)
def test_weighted_sums_of_exponentials_read_a_long_row_once(target, device):
    x, v = torch.randn(2, 2, 900001, generator=torch.Generator().manual_seed(0)).to(device)
    x[0, :5000] = -torch.inf
    x[1, :5000], v[1, :5000] = -1e4, 3e38  # their sum overflows before the maximum has risen
    report = compare(expectation, x, v)
    assert sum(kernel.bytes_read for kernel in report.kernels) == x.nbytes + v.nbytes
