"""Activation functions and their gradients."""

import math

from shapefuse._builder import Number, Operand, Value
from shapefuse._dtypes import FLOAT64, math_type
from shapefuse._operators.promotion import composite, is_literal
from shapefuse._operators.table import lowers

# The tanh form of GELU is x (1 + tanh u) / 2 = x sigmoid(2u), with 2u = x (LINEAR + CUBIC x^2).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _tanh_gate(x: Value) -> Value:
    return (x * (x * x * _CUBIC + _LINEAR)).apply("sigmoid")


def _normal_cdf(x: Value) -> Value:
    return (x * math.sqrt(0.5)).apply("erf") * 0.5 + 0.5


@lowers("relu")
def relu(x: Value) -> Value:
    return x.maximum(0)


def _is_cut_off(x: Value, level: Operand) -> Value:
    """The level takes x's dtype, but for a 16-bit float on the CPU."""
    dtype = x.dtype if x.builder.on_gpu or is_literal(level, 0) else math_type(x.dtype)
    return x.to(dtype) <= x.builder.constant(level, dtype)


@lowers("threshold")
def threshold(x: Value, level: Operand, fill: Operand) -> Value:
    return _is_cut_off(x, level).select(x.builder.constant(fill, x.dtype), x)


@lowers("threshold_backward")
def threshold_backward(grad: Value, x: Value, level: Operand) -> Value:
    return _is_cut_off(x, level).select(0, grad)


@lowers("leaky_relu")
@composite
def leaky_relu(x: Value, slope: Operand = 0.01) -> Value:
    return (x > 0).select(x, x * slope)


@lowers("elu")
@composite
def elu(x: Value, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Value:
    return (x > 0).select(x, (x * input_scale).apply("expm1") * alpha) * scale


@lowers("celu")
def celu(x: Value, alpha: Operand = 1) -> Value:
    alpha = x.builder.constant(alpha, FLOAT64)
    return elu(x, Number.of(alpha), 1, Number.of(1 / alpha))


@lowers("softplus")
@composite
def softplus(x: Value, beta: Operand = 1, level: Operand = 20) -> Value:
    scaled = x * beta
    return (scaled > level).select(x, scaled.apply("exp").apply("log1p") / beta)


@lowers("gelu")
@composite
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return x * (_tanh_gate(x) if approximate == "tanh" else _normal_cdf(x))


@lowers("gelu_backward")
@composite
def gelu_backward(grad: Value, x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        gate = _tanh_gate(x)
        return grad * (gate + gate * (1 - gate) * x * (x * x * (3 * _CUBIC) + _LINEAR))
    density = (x * x * -0.5).apply("exp") * (1 / math.sqrt(2 * math.pi))
    return grad * (_normal_cdf(x) + x * density)


@lowers("silu")
@composite
def silu(x: Value) -> Value:
    return x * x.apply("sigmoid")


@lowers("silu_backward")
@composite
def silu_backward(grad: Value, x: Value) -> Value:
    gate = x.apply("sigmoid")
    return grad * gate * (1 + x * (1 - gate))


@lowers("sigmoid_backward")
@composite
def sigmoid_backward(grad: Value, y: Value) -> Value:
    return grad * (1 - y) * y


@lowers("tanh_backward")
@composite
def tanh_backward(grad: Value, y: Value) -> Value:
    return grad * (1 - y * y)
