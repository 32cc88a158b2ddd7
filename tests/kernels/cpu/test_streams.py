"""Results that are large enough to be written past the caches."""

import numpy as np
import pytest
from oracle import agree, normal

import gradkiln as gk


@pytest.mark.parametrize("width", [64, 72])  # Rows of 72 do not start on cache lines.
def test_a_large_intermediate_reaches_its_readers(width):
    x, first, second = normal(50_001, 3), normal(3, width), normal(width, 2)
    hidden = np.maximum(x @ first, 0)
    agree(gk.compile(lambda x, a, b: (x @ a).relu() @ b)(x, first, second), hidden @ second)
