"""Kernels that differ only in sizes share their code."""

import numpy as np
from oracle import normal

import gradkiln as gk

WIDTHS = (16, 48, 80, 96, 21, 37, 53)


def scaled(large, *arrays):
    """The large array makes the others' kernels minor."""
    return large + 1, [(x * 2 + x.sum(0)).exp() for x in arrays], [x.amax(1) for x in arrays]


def sources(function, arrays):
    return [x.source for x in function._function.prepare("call", arrays, {}).program._schedule.launches]


def test_minor_kernels_share_code_and_keep_their_results():
    arrays = [normal(3 + number, width) for number, width in enumerate(WIDTHS)]
    merged, apart = gk.compile(scaled, dynamic=False), gk.compile(scaled, dynamic=False)
    large, small = np.zeros((2048, 1024), np.float32), np.zeros((2, 2), np.float32)
    for ours, theirs in zip(merged(large, *arrays)[1:], apart(small, *arrays)[1:], strict=True):
        for a, b in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(a.numpy(), b.numpy())
    assert len(set(sources(merged, (large, *arrays)))) < len(set(sources(apart, (small, *arrays)))) - len(WIDTHS)


def test_merged_kernels_run_beside_those_of_run_time_size():
    weights = [gk.tensor(normal(4, width)) for width in WIDTHS]
    arrays, function = [x.numpy() for x in weights], gk.compile(lambda large: scaled(large, *weights))
    for rows in (2048, 2000, 7):
        large, results, _ = function(np.zeros((rows, 1024), np.float32))
        assert large.shape == (rows, 1024)
        for x, result in zip(arrays, results, strict=True):
            np.testing.assert_allclose(result.numpy(), np.exp(x * 2 + x.sum(0)), rtol=1e-5)
