"""The limits on size and depth that docs/limits.md states, and the errors for going beyond them."""

import math

from gradkiln._dtypes import Shape
from gradkiln._errors import ShapeError, UsageError
from gradkiln.sizes.symbolic import traced_value

# Compiler passes add a few axes of their own, and parts of NumPy allow only 32.
MAX_DIMENSIONS = 24
# This is the size of a process's address space. It keeps every index and byte offset far from overflowing 64 bits.
MAX_ELEMENTS = 1 << 48
# Tracing and compiling take time for each argument and operation. These limits turn a seeming hang into an error.
MAX_ARGUMENTS = 10_000
MAX_OPERATIONS = 200_000
# Python allows 1,000 frames. Each level of modules takes up to four of them, and each level of views takes one.
MAX_MODULE_DEPTH = 128
MAX_VIEW_DEPTH = 256


def require_possible(shape: Shape) -> None:
    if len(shape) > MAX_DIMENSIONS:
        raise ShapeError(f"a tensor can have at most {MAX_DIMENSIONS} dimensions, but this one has {len(shape):,}.")
    if math.prod(filter(None, map(traced_value, shape))) > MAX_ELEMENTS:
        raise ShapeError(f"a tensor can have at most 2**48 elements, so it cannot have the shape {shape}.")


def too_many_arguments(count: int) -> UsageError:
    return UsageError(
        f"a call can have at most {MAX_ARGUMENTS:,} arrays and floats, but this one has {count:,}.\n"
        "Each item of a list counts. Pass one array in place of a long list."
    )


def too_many_operations() -> UsageError:
    return UsageError(
        f"a compiled function can have at most {MAX_OPERATIONS:,} tensor operations, and this one has more.\n"
        "A Python loop is fully unrolled. Use gk.scan, whose cell is traced once, or loop outside the function.\n"
        "An optimizer's update counts too: AdamW takes about 40 operations for each parameter tensor."
    )


def module_too_deep(outermost: object) -> UsageError:
    return UsageError(
        f"modules can be nested at most {MAX_MODULE_DEPTH} deep, and this {type(outermost).__name__} goes deeper, or "
        "contains itself.\nPut layers side by side, in one nn.Sequential or nn.ModuleList."
    )


def view_too_deep() -> UsageError:
    return UsageError(
        f"at most {MAX_VIEW_DEPTH} views, such as slices and reshapes, can be chained.\n"
        "Take each view from the original tensor, or end the chain with clone()."
    )


def recursion_too_deep(what: str) -> UsageError:
    return UsageError(f"{what} deeper than Python's recursion limit allows. It may be endless.")
