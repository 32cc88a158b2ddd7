"""Operators that compute each element from the same element of their operands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from gradkiln._dtypes import Array, DType, arithmetic_type, boolean, float32, is_half
from gradkiln._errors import ArgumentError, DTypeError
from gradkiln.graph.node import AxisMap, Node, Operator, Reader, same_axes
from gradkiln.loops import half, libm, values
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import Position
from gradkiln.loops.values import Value
from gradkiln.ops.constants import fill
from gradkiln.ops.promotion import common_shape, common_type
from gradkiln.ops.views import expand
from gradkiln.sizes.dims import is_dynamic

Operand: TypeAlias = Node | float


@dataclass(frozen=True)
class Pointwise(Operator):
    """An operator whose operands and result all have the same shape."""

    def axis_map(self, node: Node, operand: int) -> AxisMap | None:
        return same_axes(node.shape)


class Cast(Pointwise):
    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        return arrays[0]  # The interpreter converts every result to its node's type.

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return [cast(dy, node.inputs[0].dtype)]

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        value = operands[0](at)
        return half.from_float32(value.astype(float32), node.dtype) if is_half(node.dtype) else value.astype(node.dtype)


class Widen(Cast):
    """A cast from half precision to float32. It counts as a view, so that memory holds the narrow form."""

    is_view = True

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        return half.to_float32(operands[0](at))


def cast(x: Node, dtype: DType) -> Node:
    if x.dtype != dtype and is_half(x.dtype):
        x = Node(Widen(), [x], x.shape, float32)
    return x if x.dtype == dtype else Node(Cast(), [x], x.shape, dtype)


def widened(x: Node) -> Node:
    return cast(x, arithmetic_type(x.dtype))


def _conform(x: Operand, shape: tuple[int, ...], dtype: DType) -> Node:
    return expand(cast(x, dtype), shape) if isinstance(x, Node) else fill(x, shape, dtype)


def _shape_of(name: str, operands: Sequence[Operand]) -> tuple[int, ...]:
    return common_shape(name, [x.shape for x in operands if isinstance(x, Node)] or [()])


@dataclass(frozen=True, eq=False)
class Elementwise(Pointwise):
    """An element-wise function. Calling it broadcasts and promotes the operands, and builds the node.

    `derivative(dy, y, *operands)` returns the operands' gradients. `takes` says which types it works on: "float"
    promotes integers, "number" refuses bool and "bits" refuses floats. `cost` estimates its instructions.
    """

    label: str
    numpy: Callable[..., Array]
    emit: Callable[..., Value]
    derivative: Callable[..., Sequence[Node | None]] | None = None
    takes: Literal["any", "float", "number", "bits"] = "any"
    compares: bool = False
    cost: float = 1

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def name(self) -> str:
        return self.label

    def __call__(self, *operands: Operand) -> Node:
        dtype = common_type(operands)
        if self.takes == "float" and dtype.kind != "f":
            dtype = float32
        if (self.takes, dtype.kind) in (("number", "b"), ("bits", "f")):
            raise DTypeError(f"{self.label} does not work on {dtype} tensors.")
        shape = _shape_of(self.label, operands)
        return Node(self, [_conform(x, shape, dtype) for x in operands], shape, boolean if self.compares else dtype)

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        return self.numpy(*arrays)

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return self.derivative(dy, node, *node.inputs) if self.derivative else super().gradient(node, dy)

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        return self.emit(*(read(at) for read in operands))


class Where(Pointwise):
    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        return np.where(arrays[0], arrays[1], arrays[2])

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return [None, where(node.inputs[0], dy, 0), where(node.inputs[0], 0, dy)]

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        return values.select(*(read(at) for read in operands))


def where(condition: Node, chosen: Operand, otherwise: Operand) -> Node:
    if condition.dtype != boolean:
        raise DTypeError(f"where needs a bool condition, but got {condition.dtype}.")
    shape, dtype = _shape_of("where", [condition, chosen, otherwise]), common_type([chosen, otherwise])
    operands = [expand(condition, shape), _conform(chosen, shape, dtype), _conform(otherwise, shape, dtype)]
    return Node(Where(), operands, shape, dtype)


def unary(
    name: str, numpy: Callable[..., Array], emit: Callable[..., Value], slope: Callable[..., Operand], cost: float = 40
) -> Elementwise:
    """Define a function of one float, whose derivative at `x` with the result `y` is `slope(x, y)`."""
    return Elementwise(name, numpy, emit, lambda dy, y, x: [mul(dy, slope(x, y))], "float", cost=cost)


def _extreme_derivative(dy: Node, y: Node, a: Node, b: Node) -> Sequence[Node]:
    """Pass the gradient to the operand that won. As in PyTorch, equal operands get half each."""
    masks = ((equal(y, x), equal(a, b)) for x in (a, b))
    return [where(ties, mul(dy, 0.5), where(wins, dy, 0)) for wins, ties in masks]


def _pow_derivative(dy: Node, y: Node, base: Node, exponent: Node) -> Sequence[Node]:
    by_base = where(equal(exponent, 0), 0, mul(exponent, _pow(base, sub(exponent, 1))))
    by_exponent = where(bitwise_and(equal(base, 0), less_equal(0, exponent)), 0, mul(y, log(base)))
    return [mul(dy, by_base), mul(dy, by_exponent)]


add: Elementwise = Elementwise(
    "add", np.add, lambda a, b: a | b if a.dtype == boolean else a + b, lambda dy, y, a, b: [dy, dy]
)
sub: Elementwise = Elementwise("sub", np.subtract, Value.__sub__, lambda dy, y, a, b: [dy, neg(dy)], "number")
mul: Elementwise = Elementwise("mul", np.multiply, Value.__mul__, lambda dy, y, a, b: [mul(dy, b), mul(dy, a)])
div: Elementwise = Elementwise(
    "div", np.divide, Value.__truediv__, lambda dy, y, a, b: [div(dy, b), neg(mul(div(dy, b), y))], "float", cost=6
)
neg: Elementwise = Elementwise("neg", np.negative, Value.__neg__, lambda dy, y, x: [neg(dy)], "number")
absolute: Elementwise = Elementwise("abs", np.abs, abs, lambda dy, y, x: [mul(dy, sign(x))], "number")
maximum: Elementwise = Elementwise("maximum", np.maximum, values.maximum, _extreme_derivative, cost=2)
minimum: Elementwise = Elementwise("minimum", np.minimum, values.minimum, _extreme_derivative, cost=2)
sqrt: Elementwise = Elementwise(
    "sqrt", np.sqrt, lambda x: x.unary("sqrt"), lambda dy, y, x: [div(dy, add(y, y))], "float", cost=8
)
exp: Elementwise = unary("exp", np.exp, libm.exp, lambda x, y: y, cost=20)
log: Elementwise = Elementwise("log", np.log, libm.log, lambda dy, y, x: [div(dy, x)], "float", cost=30)
tanh: Elementwise = unary("tanh", np.tanh, libm.tanh, lambda x, y: sub(1, mul(y, y)))
sigmoid: Elementwise = unary(
    "sigmoid", lambda x: np.exp(-np.logaddexp(0, -x)), libm.sigmoid, lambda x, y: mul(y, sub(1, y)), cost=28
)
# The gradients of relu and hardtanh read y rather than x, so that x need not be kept after the forward pass.
relu: Elementwise = Elementwise(
    "relu",
    lambda x: np.maximum(x, 0),
    lambda x: values.maximum(x, values.literal(0, x.dtype)),
    lambda dy, y, x: [where(less_equal(y, 0), 0, dy)],
    "number",
)
hardtanh: Elementwise = Elementwise(
    "hardtanh",
    np.clip,
    lambda x, low, high: values.minimum(values.maximum(x, low), high),
    lambda dy, y, x, low, high: [where(bitwise_or(less_equal(y, low), less_equal(high, y)), 0, dy), None, None],
    "number",
    cost=2,
)
_pow: Elementwise = Elementwise("pow", np.power, libm.power, _pow_derivative, "float", cost=120)
# The `contract_fma` pass, rather than LLVM, creates this, so that kernels that recompute a value round it alike.
multiply_add: Elementwise = Elementwise("multiply_add", lambda a, b, c: a * b + c, values.multiply_add)

less: Elementwise = Elementwise("less", np.less, Value.__lt__, compares=True)
less_equal: Elementwise = Elementwise("less_equal", np.less_equal, Value.__le__, compares=True)
equal: Elementwise = Elementwise("equal", np.equal, Value.equals, compares=True)
bitwise_and: Elementwise = Elementwise("and", np.bitwise_and, Value.__and__, takes="bits")
bitwise_or: Elementwise = Elementwise("or", np.bitwise_or, lambda a, b: a | b, takes="bits")
bitwise_xor: Elementwise = Elementwise("xor", np.bitwise_xor, Value.__xor__, takes="bits")
bitwise_not: Elementwise = Elementwise("not", np.invert, Value.__invert__, takes="bits")


def not_equal(a: Operand, b: Operand) -> Node:
    return bitwise_not(equal(a, b))


def sign(x: Node) -> Node:
    if x.dtype == boolean:
        return x
    return sub(cast(less(0, x), x.dtype), cast(less(x, 0), x.dtype))


def as_float(x: Node) -> Node:
    return x if x.dtype.kind == "f" else cast(x, float32)


def rsqrt(x: Node) -> Node:
    return div(1, sqrt(x))


def converted(value: Operand, dtype: DType) -> Node:
    return cast(value, dtype) if isinstance(value, Node) else fill(value, (), dtype)


def clamp(x: Node, low: Operand | None, high: Operand | None) -> Node:
    """Clamp `x`. Unlike `hardtanh`, this passes the gradient at the bounds themselves."""
    if low is not None:
        x = where(less(x, low), low, x)
    return x if high is None else where(less(high, x), high, x)


def power(base: Operand, exponent: Operand) -> Node:
    dtype = common_type([base, exponent])
    if isinstance(base, Node) and not isinstance(exponent, Node):
        if dtype.kind != "f" and exponent < 0:
            raise ArgumentError("integers cannot be raised to a negative integer power.")
        if is_dynamic(exponent):
            return power(base, fill(exponent, (), dtype))
        if dtype.kind != "f" or exponent in (-2, -1, 0, 1, 2, 3, 4):
            # A few products are faster than `pow`. Invert first, since a product that overflows makes the gradient NaN.
            factor = div(1, cast(base, dtype)) if exponent < 0 else cast(base, dtype)
            return repeated_product(factor, abs(int(exponent)))
        if abs(exponent) == 0.5:
            return sqrt(base) if exponent > 0 else rsqrt(base)
    if dtype == boolean:
        raise DTypeError("pow does not work on two bool tensors.")
    if dtype.kind != "f":
        return _integer_power(converted(base, dtype), converted(exponent, dtype))
    return _pow(base, exponent)


def _integer_power(base: Node, exponent: Node) -> Node:
    """Use repeated squaring, as floats cannot hold every int64. A negative exponent gives 0 unless |base| is 1."""
    result = fill(1, (), base.dtype)
    square = base
    for bit in range(np.iinfo(base.dtype).max.bit_length()):
        result = mul(result, where(equal(bitwise_and(exponent, 1 << bit), 0), 1, square))
        square = mul(square, square)
    return where(bitwise_and(less(exponent, 0), not_equal(absolute(base), 1)), 0, result)


def repeated_product(x: Node, count: int) -> Node:
    if count == 0:
        # The result passes through `where`, so that x gets a gradient of zero rather than none.
        return where(fill(True, (), boolean), 1, x)
    if count == 1:
        return x
    root = repeated_product(x, count // 2)
    return mul(mul(root, root), x) if count % 2 else mul(root, root)
