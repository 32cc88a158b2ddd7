"""Division, clamping, rounding and interpolation, with PyTorch's handling of their edge cases."""

import math
from collections.abc import Callable

from gradkiln._dtypes import int64
from gradkiln._errors import DivisionError, user_place
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew, transcendental as fn
from gradkiln.ops.indexing import out_of_range
from gradkiln.ops.remainder import div_rem
from gradkiln.ops.views import detach
from gradkiln.sizes.dims import is_dynamic
from gradkiln.sizes.symbolic import traced_value
from gradkiln.tensors.context import active
from gradkiln.tensors.shapes import require_float


def divided(part: int, down: bool, a: ew.Operand, b: ew.Operand) -> Node:
    """Return the whole quotient (`part` 0) or the remainder (1). The quotient rounds `down`, or else towards zero."""
    results, place = div_rem(a, b, down=down), user_place()

    def complain(_: int) -> Exception:
        return DivisionError("an integer was divided by zero.", place)

    if results[0].dtype.kind != "f" and results[0].size:
        if isinstance(b, Node):
            active().checks.append(out_of_range(ew.cast(ew.equal(b, 0), int64), 0, 1, complain))
        elif b == 0:
            raise complain(0)
    return results[part]


def clamped(x: Node, low: ew.Operand | None, high: ew.Operand | None) -> Node:
    """Clamp `x`. A bound that is NaN must give NaN, which a plain comparison with it would not."""
    if isinstance(low, Node) and high is not None:
        low = ew.where(ew.equal(low, high), detach(low), low)  # PyTorch gives `low` no gradient if it equals `high`.
    result = ew.clamp(x, low, high)
    for bound in (low, high):
        if bound is not None and (
            bound.dtype.kind == "f" if isinstance(bound, Node) else math.isnan(traced_value(bound))
        ):
            result = ew.where(ew.not_equal(bound, bound), bound, result)
    return result


def rounded(decimals: int, x: Node) -> Node:
    if not decimals:
        return fn.round_to_even(x)
    scale, x = 10.0 ** abs(decimals), require_float("round with decimals", x)
    there, back = (ew.mul, ew.div) if decimals > 0 else (ew.div, ew.mul)
    return back(fn.round_to_even(there(x, scale)), scale)


def interpolated(start: Node, end: ew.Operand, weight: ew.Operand) -> Node:
    """Interpolate from the nearer end, so that weights of 0 and 1 give the ends exactly."""
    difference = ew.sub(end, start)
    if is_dynamic(weight):
        weight = ew.converted(weight, difference.dtype)
    if not isinstance(weight, Node):
        origin, share = (start, weight) if abs(weight) < 0.5 else (end, weight - 1)
        return ew.add(origin, ew.mul(share, difference))
    near_start = ew.less(ew.absolute(weight), 0.5)
    return ew.add(ew.where(near_start, start, end), ew.mul(ew.where(near_start, weight, ew.sub(weight, 1)), difference))


def added_product(combine: Callable[..., Node], x: Node, a: ew.Operand, b: ew.Operand, scale: ew.Operand) -> Node:
    return ew.add(x, combine(a if type(scale) is int and scale == 1 else ew.mul(scale, a), b))
