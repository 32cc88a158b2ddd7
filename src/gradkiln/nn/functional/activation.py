"""Activation functions, and `one_hot`."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from gradkiln._dtypes import int64
from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.graph.node import Node
from gradkiln.nn.functional.arguments import maybe_inplace, per_channel
from gradkiln.ops import elementwise as ew, transcendental as fn
from gradkiln.ops.constants import fill, iota
from gradkiln.ops.elementwise import Operand, add, div, less, less_equal, mul, sub, where
from gradkiln.ops.views import overwrite, reshape, wrap_axis
from gradkiln.tensors.indexing import checked
from gradkiln.tensors.methods.reductions import position_of_extreme, softmax_along
from gradkiln.tensors.shapes import require_float, uniform
from gradkiln.tensors.tensor import Tensor, TensorLike, apply, as_tensor

# The constants of Klambauer et al. (2017), for which a mean of 0 and a variance of 1 are a fixed point of SELU.
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_MIN_DRAW = 1e-30


def _activate(function: Callable[..., Node], input: TensorLike, *settings: Any, inplace: bool = False) -> Tensor:
    def on_floats(x: Node, *numbers: Operand) -> Node:
        require_float("an activation", x)
        return function(x, *(n if isinstance(n, Node) else fill(n, (), x.dtype) for n in numbers))

    return maybe_inplace(input, apply(on_floats, as_tensor(input), *settings), inplace)


def relu(input: TensorLike, inplace: bool = False) -> Tensor:
    """Return `max(input, 0)`, the rectified linear unit."""
    return maybe_inplace(input, as_tensor(input).relu(), inplace)


def hardtanh(input: TensorLike, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """Clamp `input` to the range from `min_val` to `max_val`."""
    if isinstance(min_val, Real) and isinstance(max_val, Real) and min_val > max_val:
        raise ArgumentError(f"hardtanh needs min_val <= max_val, but got {min_val} and {max_val}.")
    x = as_tensor(input)
    if not x.is_floating_point():
        min_val, max_val = (int(b) if isinstance(b, float) and math.isfinite(b) else b for b in (min_val, max_val))
    return maybe_inplace(input, apply(ew.hardtanh, x, min_val, max_val), inplace)


def relu6(input: TensorLike, inplace: bool = False) -> Tensor:
    """Return `min(max(input, 0), 6)`."""
    return hardtanh(input, 0, 6, inplace)


def _leaky(x: Node, slope: Node) -> Node:
    return where(less(0, x), x, mul(x, slope))


def leaky_relu(input: TensorLike, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """Return `input` where it is positive, and `negative_slope * input` elsewhere."""
    return _activate(_leaky, input, negative_slope, inplace=inplace)


def relun(input: TensorLike, max_val: float, negative_slope: float = 0.0) -> Tensor:
    """Return `min(leaky_relu(input, negative_slope), max_val)`."""
    return _activate(lambda x, top, a: ew.hardtanh(_leaky(x, a), -math.inf, top), input, max_val, negative_slope)


def prelu(input: TensorLike, weight: TensorLike) -> Tensor:
    """Apply a leaky ReLU whose slope is `weight`: one number, or one for each channel."""

    def sloped(x: Node, slopes: Node) -> Node:
        if slopes.size > 1 and len(x.shape) < 2:
            raise ShapeError(f"prelu has {slopes.size} slopes, but an input of shape {x.shape} has no channels.")
        return _leaky(x, reshape(slopes, ()) if slopes.size == 1 else per_channel("prelu", "weight", slopes, x))

    return _activate(sloped, input, weight)


def threshold(input: TensorLike, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """Return `input` where it is above `threshold`, and `value` elsewhere."""

    def replace(x: Node, limit: Operand, b: Operand) -> Node:
        return where(less_equal(x, limit), ew.converted(b, x.dtype), x)

    return maybe_inplace(input, apply(replace, as_tensor(input), threshold, value), inplace)


def _exponential_linear(x: Node, alpha: Operand, rate: Operand) -> Node:
    # The branch that is not taken must not overflow, or its zero gradient would turn into NaN.
    return where(less(0, x), x, mul(fn.expm1(mul(where(less(0, x), 0, x), rate)), alpha))


def elu(input: TensorLike, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Return `input` where it is positive, and `alpha * (exp(input) - 1)` elsewhere."""
    return _activate(lambda x, a: _exponential_linear(x, a, 1), input, alpha, inplace=inplace)


def celu(input: TensorLike, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Return `input` where it is positive, and `alpha * (exp(input / alpha) - 1)` elsewhere."""
    if isinstance(alpha, Real) and alpha == 0:
        raise ArgumentError("celu divides by alpha, so it cannot be 0.")
    return _activate(lambda x, a: _exponential_linear(x, a, div(1, a)), input, alpha, inplace=inplace)


def selu(input: TensorLike, inplace: bool = False) -> Tensor:
    """Apply the self-normalising ELU, `1.0507 * elu(input, 1.6733)`, which keeps a mean of 0 and a variance of 1."""
    return _activate(lambda x: mul(_exponential_linear(x, _SELU_ALPHA, 1), _SELU_SCALE), input, inplace=inplace)


def gelu(input: TensorLike, *, approximate: str = "none") -> Tensor:
    """Return `input * Phi(input)`, where Phi is the standard normal CDF. `approximate="tanh"` estimates Phi by tanh."""
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f'approximate must be "none" or "tanh", but is {approximate!r}.')
    return _activate(fn.gelu if approximate == "none" else fn.gelu_by_tanh, input)


def silu(input: TensorLike, inplace: bool = False) -> Tensor:
    """Return `input * sigmoid(input)`, also called swish."""
    return _activate(fn.silu, input, inplace=inplace)


def mish(input: TensorLike, inplace: bool = False) -> Tensor:
    """Return `input * tanh(softplus(input))`."""
    return _activate(lambda x: mul(x, ew.tanh(fn.softplus(x))), input, inplace=inplace)


def glu(input: TensorLike, dim: int = -1) -> Tensor:
    """Split `input` in two along `dim`, and return the first half times the sigmoid of the second."""
    x = as_tensor(input)
    if x.size(dim) % 2:
        raise ShapeError(f"glu halves dim {dim}, but its size in {x.shape} is odd.")
    return apply(lambda a, b: mul(a, ew.sigmoid(b)), *x.chunk(2, dim))


def sigmoid(input: TensorLike) -> Tensor:
    """Return `1 / (1 + exp(-input))`."""
    return as_tensor(input).sigmoid()


def logsigmoid(input: TensorLike) -> Tensor:
    """Return `log(sigmoid(input))`."""
    return _activate(lambda x: ew.neg(fn.softplus(ew.neg(x))), input)


def _hard_sigmoid(x: Node, slope: Node, offset: Node) -> Node:
    # The product is rounded before the offset is added, which puts the default corners exactly at -3 and 3.
    return add(ew.hardtanh(mul(x, slope), ew.neg(offset), sub(1, offset)), offset)


def hardsigmoid(input: TensorLike, inplace: bool = False, *, slope: float = 1 / 6, offset: float = 0.5) -> Tensor:
    """Return `slope * input + offset`, clamped to the range from 0 to 1."""
    return _activate(_hard_sigmoid, input, slope, offset, inplace=inplace)


def hardswish(input: TensorLike, inplace: bool = False) -> Tensor:
    """Return `input * hardsigmoid(input)`."""
    return _activate(lambda x: mul(mul(x, ew.hardtanh(add(x, 3), 0, 6)), 1 / 6), input, inplace=inplace)


def softplus(input: TensorLike, beta: float = 1.0, threshold: float = 20.0, *, scale: float | None = None) -> Tensor:
    """Return `scale * log(1 + exp(beta * input))`, or `scale * beta * input` where `beta * input > threshold`.

    `scale` defaults to `1 / beta`.
    """
    if scale is None and isinstance(beta, Real) and beta == 0:
        raise ArgumentError("softplus divides by beta, so it cannot be 0.")

    def smooth(x: Node, beta: Node, limit: Node, scale: Node) -> Node:
        steep = mul(x, beta)
        return mul(where(less(limit, steep), steep, fn.softplus(steep)), scale)

    return _activate(smooth, input, beta, threshold, 1 / beta if scale is None else scale)


def softsign(input: TensorLike) -> Tensor:
    """Return `input / (1 + abs(input))`."""
    return apply(lambda x: div(x, add(ew.absolute(x), 1)), as_tensor(input))


def tanh(input: TensorLike) -> Tensor:
    """Return the hyperbolic tangent of `input`."""
    return as_tensor(input).tanh()


def scaled_tanh(input: TensorLike, scale: float = 1.0, slope: float = 1.0) -> Tensor:
    """Return `scale * tanh(slope * input)`."""
    return _activate(lambda x, a, b: mul(ew.tanh(mul(x, b)), a), input, scale, slope)


def tanhshrink(input: TensorLike) -> Tensor:
    """Return `input - tanh(input)`."""
    return apply(lambda x: sub(x, ew.tanh(x)), as_tensor(input))


def hardshrink(input: TensorLike, lambd: float = 0.5) -> Tensor:
    """Return 0 where `abs(input) <= lambd`, and `input` elsewhere."""
    return _activate(lambda x, a: where(less_equal(ew.absolute(x), a), 0, x), input, lambd)


def softshrink(input: TensorLike, lambd: float = 0.5) -> Tensor:
    """Move `input` towards zero by `lambd`, stopping at zero."""
    if isinstance(lambd, Real) and lambd < 0:
        raise ArgumentError(f"softshrink needs a lambd from 0 up, but got {lambd}.")
    return _activate(lambda x, a: sub(x, ew.clamp(x, ew.neg(a), a)), input, lambd)


def linear_activation(input: TensorLike, slope: float = 1.0, offset: float = 0.0) -> Tensor:
    """Return `slope * input + offset`."""
    return _activate(lambda x, a, b: add(mul(x, a), b), input, slope, offset)


def power_activation(input: TensorLike, exponent: float, slope: float = 1.0, offset: float = 0.0) -> Tensor:
    """Return `(slope * input + offset) ** exponent`."""
    return linear_activation(input, slope, offset) ** exponent


def exponential_activation(input: TensorLike, base: float = math.e, slope: float = 1.0, offset: float = 0.0) -> Tensor:
    """Return `base ** (slope * input + offset)`."""
    return _activate(lambda x, c, a, b: ew.exp(mul(add(mul(x, a), b), ew.log(c))), input, base, slope, offset)


def logarithm_activation(input: TensorLike, base: float = math.e, slope: float = 1.0, offset: float = 0.0) -> Tensor:
    """Return the logarithm of `slope * input + offset` to the given `base`."""
    return _activate(lambda x, c, a, b: div(ew.log(add(mul(x, a), b)), ew.log(c)), input, base, slope, offset)


def _softmax_dim(x: Tensor, dim: int | None) -> int:
    pytorch_default = 0 if x.ndim in (0, 1, 3) else 1
    return pytorch_default if dim is None else dim


def softmax(input: TensorLike, dim: int | None = None, *, dtype: Any = None) -> Tensor:
    """Turn `input` into probabilities along `dim`: `exp(input)` divided by its sum."""
    x = as_tensor(input)
    return x.softmax(_softmax_dim(x, dim), dtype=dtype)


def softmin(input: TensorLike, dim: int | None = None, *, dtype: Any = None) -> Tensor:
    """Return `softmax` of `-input`."""
    return softmax(-as_tensor(input).to(dtype), dim)


def gumbel_softmax(logits: TensorLike, tau: float = 1.0, hard: bool = False, *, dim: int = -1) -> Tensor:
    """Draw a relaxed one-hot sample along `dim`: the softmax of `logits` plus Gumbel noise, at the temperature `tau`.

    With `hard` the result is exactly one-hot, but has the gradient of the relaxed sample.
    """

    def sample(x: Node, tau: Operand) -> Node:
        # A draw of 0 would give infinite noise.
        draws = ew.clamp(uniform(x.shape, require_float("gumbel_softmax", x).dtype), _MIN_DRAW, None)
        soft = softmax_along(div(sub(x, ew.log(ew.neg(ew.log(draws)))), tau), dim, logarithm=False)
        if not hard:
            return soft
        classes = iota(x.shape, wrap_axis(dim, len(x.shape))) if x.shape else 0
        return overwrite(soft, ew.cast(ew.equal(classes, position_of_extreme("max", soft, dim, True)), x.dtype))

    return apply(sample, as_tensor(logits), tau)


def log_softmax(input: TensorLike, dim: int | None = None, *, dtype: Any = None) -> Tensor:
    """Return the logarithm of `softmax`, computed so that it does not underflow."""
    x = as_tensor(input)
    return x.log_softmax(_softmax_dim(x, dim), dtype=dtype)


def one_hot(tensor: TensorLike, num_classes: int = -1) -> Tensor:
    """Encode integer labels as int64 one-hot vectors in a new last dimension.

    By default `num_classes` is the largest label plus one. Inside a compiled function it must be given.
    """
    labels = as_tensor(tensor)
    classes = int(labels.max()) + 1 if num_classes == -1 else num_classes

    def encode(x: Node) -> Node:
        column = reshape(checked(x, classes, wraps=False), (*x.shape, 1))
        return ew.cast(ew.equal(column, iota((classes,), 0)), int64)

    return apply(encode, labels)
