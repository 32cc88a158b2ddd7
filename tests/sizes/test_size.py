"""The algebra of sizes, against Python's integers."""

import itertools
import math
import operator
import random

import numpy as np
import pytest
from oracle import seeds

from gradkiln.loops.index import Atom, Index, dot, lane, unravel
from gradkiln.sizes.evaluation import compiled, evaluator, source_for
from gradkiln.sizes.ranges import length_of, sliced
from gradkiln.sizes.scope import SizeScope
from gradkiln.sizes.shapes import SymbolicShapes, until_traced
from gradkiln.sizes.size import larger, lower_bound, smaller, substituted, upper_bound
from gradkiln.sizes.symbolic import text_of


def random_expression(rng, depth):
    """A function of three sizes, which may be plain or symbolic."""
    if not depth:
        constant, which = rng.randint(-5, 9), rng.randrange(4)
        return lambda *sizes: (*sizes, constant)[which]
    a, b = (random_expression(rng, rng.randrange(depth)) for _ in "ab")
    constant, which, kind = rng.choice([2, 3, 4, 6, -2]), rng.randrange(3), rng.randrange(9)
    if kind < 5:
        return lambda *s: (operator.add, operator.sub, operator.mul, smaller, larger)[kind](a(*s), b(*s))
    divide = operator.floordiv if kind % 2 else operator.mod
    return lambda *s: divide(a(*s), constant if kind < 7 else s[which] * abs(constant) + which)


@pytest.mark.parametrize("seed", seeds(5))
def test_expressions_have_the_values_and_bounds_of_integers(seed):
    rng, scope = random.Random(seed), SizeScope()
    symbols = [scope.symbol(rng.randint(1, 9)) for _ in range(3)]
    functions = [random_expression(rng, 4) for _ in range(60)]
    sizes = [function(*symbols) for function in functions]
    evaluate = evaluator(scope, sizes)
    rebuilt = compiled(source_for(scope, sizes), symbolic=True)(*symbols)
    for _ in range(20):
        values = [rng.choice([1, 2, rng.randint(1, 40)]) for _ in symbols]
        expected, named = tuple(f(*values) for f in functions), dict(zip(scope.symbols, values, strict=True))
        assert evaluate(*values) == expected == tuple(substituted(size, named) for size in rebuilt)
        assert all(lower_bound(size) <= n <= upper_bound(size) for size, n in zip(sizes, expected, strict=True))


def test_equal_expressions_are_one_object():
    scope = SizeScope()
    b, t = scope.symbol(4), scope.symbol(9)
    assert b * (t - 1) * 8 // (t - 1) is 8 * b
    assert ((t - 1) // 2 + 1 - 1) // 2 + 1 is (t + 3) // 4 is -(-t // 4)
    assert type((t + -t % 8) % 8) is int and type(b * t - t * b) is int


def traced(function, *values):
    """The shapes that a trace of `function` ends with, and its result."""
    scope = SizeScope()

    def attempt(shapes):
        with shapes.scope.tracing():
            return shapes, function(*shapes.shapes[0])

    return until_traced(SymbolicShapes(scope, [tuple(map(scope.symbol, values))]), attempt)


USES = {
    "a comparison": lambda a, b: a + 1 if a > 20 else b,
    "two sizes compared": lambda a, b: max(a, b) - min(a, 7),
    "equality": lambda a, b: a if a == b else -1,
    "a remainder": lambda a, b: a // 4 if a % 4 == 0 else b,
    "truth": lambda a, b: 1 if a - 3 else b,
    "a float": lambda a, b: a / b if a / b < 0.75 else a**-0.5,
    "a division by zero": lambda a, b: a / (b - 2) if b != 2 else 0,
    "a set": lambda a, b: b if a in {2, 8, 16} else 0,
    "a dict": lambda a, b: {8: 1, 3: 2}.get(a, b),
    "text": lambda a, b: len(f"{a}") + len(str((b,))),
    "a range": lambda a, b: sum(range(a)) + b,
    "a list": lambda a, b: len([0] * a) + [1, 2, 3][b % 3],
    "NumPy": lambda a, b: int(np.prod((a, 2))) + np.int64(3) * b + int(np.arange(3).dot(np.arange(3) * b)),
    "math": lambda a, b: math.ceil(a / 3) + math.floor(math.log(b)) + round(a * 0.3),
    "its type": lambda a, b: a if isinstance(a, int) and isinstance(a / 2, float) else b,
    "bits": lambda a, b: (a >> 1) + (b & 3) + a.bit_length() + 2**b,
    "a slice": lambda a, b: length_of(sliced(a, slice(3, -b, 2))) + length_of(sliced(a, slice(b, None, -3))),
}


@pytest.mark.parametrize("use", USES)
def test_what_guards_admit_gives_pythons_result(use):
    rng = random.Random(0)
    for _ in range(12):
        values = rng.choice([1, 2, 3, 8, 24]), rng.choice([1, 2, 8, 11])
        shapes, result = traced(USES[use], *values)
        assert shapes.solve([values]) is not None
        for a in range(1, 26):
            for b in range(1, 13):
                if (symbols := shapes.solve([(a, b)])) is not None:
                    assert substituted(result, dict(zip(shapes.scope.symbols, symbols, strict=True))) == USES[use](a, b)


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (lambda a, b: a == b, (5, 5), "s0, s0"),
        (lambda a, b: a - 1 == b, (5, 4), "s0, s0 - 1"),
        (lambda a, b: a * b * 8 == a * a * 8, (5, 5), "s0, s0"),
        (lambda a, b: a // 2 // 2 * 4 == a, (8, 3), "4*s0, s1"),
        (lambda a, b: (a + 1) // 2 * 2 - 1 == a, (7, 3), "2*s0 - 1, s1"),
        (lambda a, b: range(b), (5, 4), "s0, 4"),
    ],
)
def test_an_equality_narrows_the_symbols_as_little_as_it_can(function, values, expected):
    assert ", ".join(map(text_of, traced(function, *values)[0].shapes[0])) == expected


@pytest.mark.parametrize("rounding", [math.floor, math.ceil, math.trunc])
@pytest.mark.parametrize(
    ("number", "is_guarded"),
    [
        (lambda a, b: a / 4, False),
        (lambda a, b: a * 1.5 + b / 8, False),
        (lambda a, b: -3 * a / b, False),
        (lambda a, b: (a + 2) / 3 + 1, False),
        (lambda a, b: a * 0.29, True),
        (lambda a, b: a / 49 * 49 - b, True),
        (lambda a, b: a * (7 / b), True),
        (lambda a, b: a**0.5, True),
    ],
)
def test_a_rounded_float_is_a_size_with_pythons_value(rounding, number, is_guarded):
    for values in [(100, 3), (1, 1), (7, 49)]:
        shapes, result = traced(lambda a, b: rounding(number(a, b)), *values)
        assert shapes.solve([values]) is not None
        for a, b in itertools.product([*range(1, 30), 100, 200, 2**31 - 1], [1, 3, 49]):
            if (symbols := shapes.solve([(a, b)])) is None:
                assert is_guarded
            else:
                found = substituted(result, dict(zip(shapes.scope.symbols, symbols, strict=True)))
                assert found == rounding(number(a, b))


def test_a_swallowed_retrace_still_happens():
    def function(a):
        try:
            return int(a)
        except BaseException:
            return -1

    assert traced(function, 6)[1] == 6


def test_a_vector_through_run_time_reshapes_is_contiguous():
    scope = SizeScope()
    shape = scope.symbol(4), scope.symbol(9), 24
    flat = Index.of(Atom("variable", 0, math.prod(shape) // 16)) * 16 + lane(16)
    assert dot(unravel(flat, shape), (shape[1] * 24, 24, 1)) == flat
