"""Results that are large enough to be written past the caches."""

import numpy as np
import pytest
from oracle import agree, normal

import gradkiln as gk
from gradkiln.backends.cpu.render import render
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import lane
from gradkiln.loops.values import literal


@pytest.mark.parametrize("width", [64, 72])  # Rows of 72 do not start on cache lines.
def test_a_large_intermediate_reaches_its_readers(width):
    x, first, second = normal(50_001, 3), normal(3, width), normal(width, 2)
    hidden = np.maximum(x @ first, 0)
    agree(gk.compile(lambda x, a, b: (x @ a).relu() @ b)(x, first, second), hidden @ second)


@pytest.mark.parametrize("offset", [0, 1])  # Only a store of whole cache lines goes past the caches.
def test_a_task_ends_in_a_fence_if_it_has_stored_past_the_caches(offset):
    k = Builder()
    k.store_past_caches(k.argument(gk.float32), lane(16) + offset, literal(1, gk.float32))
    source = render(k.kernel)
    assert ("nontemporal" in source) == ("fence seq_cst\nret void" in source) == (offset == 0)
