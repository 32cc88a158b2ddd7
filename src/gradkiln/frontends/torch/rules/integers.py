"""Computes sums of products of integers exactly, with operators that exist only for floats."""

import itertools
from collections.abc import Callable

from gradkiln._dtypes import float64
from gradkiln.tensors.functions import stack
from gradkiln.tensors.tensor import Tensor

# A product of two limbs has 22 bits, which leaves float64 room to add up a billion of them exactly.
_LIMB_BITS = 11


def _limbs(x: Tensor) -> list[Tensor]:
    """Return the digits of `x` in two's complement, the lowest first."""
    limbs, rest = [], x.long()
    for _ in range(0, 8 * x.dtype.itemsize, _LIMB_BITS):
        limbs.append((rest % (1 << _LIMB_BITS)).to(float64))
        rest = rest // (1 << _LIMB_BITS)
    return limbs


def exactly(multilinear: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Apply a function that is linear in each operand. Integers wrap around, as they do in PyTorch."""
    first = operands[0]
    if first.is_floating_point():
        return multilinear(*operands)
    terms = []
    for choice in itertools.product(*(enumerate(_limbs(x)) for x in operands)):
        places, limbs = zip(*choice, strict=True)
        if (shift := _LIMB_BITS * sum(places)) < 8 * first.dtype.itemsize:
            terms.append(multilinear(*limbs).round().long() * (1 << shift))
    return stack(terms).sum(0).to(first.dtype)
