"""Einstein summation, as matmuls of two operands at a time, from left to right."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from gradkiln._dtypes import int64
from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import iota
from gradkiln.ops.matmul import matmul
from gradkiln.ops.promotion import common_type
from gradkiln.ops.reduction import reduce
from gradkiln.ops.views import permute, reshape
from gradkiln.sizes.dims import is_one


@dataclass
class _Term:
    node: Node
    labels: list[str]

    def summed(self, keep: Sequence[str]) -> "_Term":
        """Sum over every axis whose label is not in `keep`, and drop the axes of length 1, which broadcast."""
        kept = [axis for axis, label in enumerate(self.labels) if label in keep and not is_one(self.node.shape[axis])]
        total = reduce("sum", self.node, [axis for axis in range(len(self.labels)) if axis not in kept])
        return _Term(reshape(total, [total.shape[axis] for axis in kept]), [self.labels[axis] for axis in kept])

    def arranged(self, labels: Sequence[str], shape: Sequence[int]) -> Node:
        return reshape(permute(self.node, [self.labels.index(x) for x in labels if x in self.labels]), shape)


def _labels(text: str, ellipsis_rank: int) -> list[str]:
    """Return a label for each axis. Those of an ellipsis are numbered from the right, as broadcasting aligns them."""
    before, dots, after = text.partition("...")
    return [*before, *(f".{number}" for number in range(ellipsis_rank, 0, -1) if dots), *after]


def _parse(equation: str, nodes: Sequence[Node]) -> tuple[list[_Term], list[str]]:
    if not isinstance(equation, str):
        raise ArgumentError('einsum takes an equation first, such as "ij,jk->ik".')
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if not all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text) for text in (*texts, right)):
        raise ArgumentError(f"einsum cannot read the equation {equation!r}. Write it in letters, like 'ij,jk->ik'.")
    if len(texts) != len(nodes):
        raise ArgumentError(f"the equation {equation!r} has {len(texts)} terms, but there are {len(nodes)} operands.")
    ellipsis_ranks = [len(x.shape) - len(text.replace("...", "")) for text, x in zip(texts, nodes, strict=True)]
    terms = [_Term(x, _labels(text, count)) for text, x, count in zip(texts, nodes, ellipsis_ranks, strict=True)]
    for text, term in zip(texts, terms, strict=True):
        if len(term.labels) != len(term.node.shape):
            raise ShapeError(f"the term {text!r} of {equation!r} does not fit an operand of shape {term.node.shape}.")
    counts = Counter(left)
    implicit = "..." + "".join(sorted(x for x in counts if x.isalpha() and counts[x] == 1))
    result = _labels(right if arrow else implicit, max(ellipsis_ranks))
    if len(set(result)) < len(result) or not set(result) <= {label for term in terms for label in term.labels}:
        raise ArgumentError(f"the result of {equation!r} must name axes of the operands, each once.")
    return terms, result


def _diagonals(term: _Term) -> _Term:
    """Mask all but the diagonal of each repeated label. `summed` then removes the repeated axes."""
    x, labels = term.node, list(term.labels)
    for axis, label in enumerate(term.labels):
        if (first := term.labels.index(label)) != axis:
            if x.shape[first] != x.shape[axis]:
                raise ShapeError(f"einsum needs equal sizes for the repeated label {label!r}, but got {x.shape}.")
            x, labels[axis] = ew.where(ew.equal(iota(x.shape, first), iota(x.shape, axis)), x, 0), ""
    return _Term(x, labels)


def einsum(equation: str, operands: Sequence[Node]) -> Node:
    dtype = common_type(operands)
    terms, result = _parse(equation, [ew.cast(x, dtype) for x in operands])
    uses = Counter(label for term in terms for label in set(term.labels))
    if dtype.kind != "f" and any(count == 1 and label not in result for label, count in uses.items()):
        # An axis that only one operand has is a plain sum, and sums of integers are int64.
        terms = [_Term(ew.cast(term.node, int64), term.labels) for term in terms]
    sizes: dict[str, int] = {}
    for term in terms:
        for label, size in zip(term.labels, term.node.shape, strict=True):
            # Comparing a run-time size with 1 makes it a constant if that is its value, so that it broadcasts.
            if not is_one(size) and sizes.setdefault(label, size) != size and 1 not in (size, sizes[label]):
                raise ShapeError(f"einsum got both {sizes[label]} and {size} as the size of {label!r} in {equation!r}.")

    def merged(labels: Sequence[str]) -> int:
        return math.prod(sizes[label] for label in labels)

    a, *others = (_diagonals(term).summed(term.labels) for term in terms)
    for number, b in enumerate(others):
        later = [*result, *(label for term in others[number + 1 :] for label in term.labels)]
        a, b = a.summed(later + b.labels), b.summed(later + a.labels)
        batch = [label for label in a.labels if label in b.labels and label in later]
        inner = [label for label in a.labels if label in b.labels and label not in later]
        rows, columns = ([x for x in term.labels if x not in batch + inner] for term in (a, b))
        batch_shape = [sizes[label] for label in batch]
        left = a.arranged(batch + rows + inner, [*batch_shape, merged(rows), merged(inner)])
        right = b.arranged(batch + inner + columns, [*batch_shape, merged(inner), merged(columns)])
        product = matmul(left, right) if inner else ew.mul(left, right)
        a = _Term(reshape(product, [sizes[label] for label in batch + rows + columns]), batch + rows + columns)
    return a.summed(result).arranged(result, [sizes.get(label, 1) for label in result])
