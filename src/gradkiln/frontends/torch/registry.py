"""The table of rules that lower ATen operators to gradkiln's.

A rule is called with every argument of the operator's schema, defaults included, and with our tensors and element
types in place of PyTorch's. Keywords that only place memory, such as `device`, are left out. A rule that declares the
keyword `result` gets the `ResultSpec` that PyTorch would give, or a sequence of them.

A rule returns tensors, which are converted to the result's type. It may return None for a result that only PyTorch's
own backward pass reads, or `NotImplemented` to leave the call to a decomposition or a host call. A view's rule returns
a view of its first operand.

Any size or number may be known only at run time. A rule for a view then needs an entry in `sizes/views.py`, and one
that reads `result.shape` needs one in `sizes/shapes.py`. Without that, the operator makes constants of its sizes.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Rule(NamedTuple):
    lower: Callable[..., Any]
    takes_result: bool
    # Without this, the rule checks its own arguments, and its results are row-major.
    uses_meta: bool


# The keys are names such as "add", for all overloads, or "sum.dim_IntList", for one.
_rules: dict[str, Rule] = {}


def rule(names: str, *, uses_meta: bool = True) -> Callable[[F], F]:
    """Register a function as the rule for these operators, whose names are separated by spaces."""

    def register(function: F) -> F:
        for name in names.split():
            assert name not in _rules, name
            _rules[name] = Rule(function, "result" in inspect.signature(function).parameters, uses_meta)
        return function

    return register


def entry_for(table: Mapping[str, T], op: torch._ops.OpOverload) -> T | None:
    prefix = "" if op.namespace == "aten" else f"{op.namespace}::"
    return table.get(prefix + op.__name__) or table.get(prefix + op.overloadpacket.__name__)


def rule_for(op: torch._ops.OpOverload) -> Rule | None:
    return entry_for(_rules, op)
